# Half of the language reference that comes with Python. It shares no paragraph with pydoc-test.
version: 1
pydoc_half: 0
