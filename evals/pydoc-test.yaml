# The other half of the language reference that comes with Python; see pydoc-calibration.
version: 1
pydoc_half: 1
