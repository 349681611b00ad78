"""The choices of where and how a package runs. Recipes read them, so this imports no torch."""

PRECISIONS = ("fp32", "fp16")
DEVICES = ("auto", "cpu", "cuda", "mps")
COMPUTE_UNITS = ("ane", "gpu", "cpu")
