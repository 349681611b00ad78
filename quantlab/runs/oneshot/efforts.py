"""What `quantize --bits` and `--size` do at each `--effort`.

Each level is a set of recipe keys. Counts are windows of text; another task's grow as its own
defaults do, and all shrink to fit the data that is given.
"""

from typing import Any

EFFORTS: dict[str, dict[str, Any]] = {
    "quick": {
        "calibration": {"samples": 12},
        "quantize": {"method": ["fisher", "tied", "gptq"]},
        "search": {"samples": 1, "trials": 1, "probes": False},
        "evaluate": {"samples": 2, "examples": 0},
    },
    "standard": {
        "calibration": {"samples": 48},
        "quantize": {"method": ["awq", "fisher", "tied", "upstream", "gptq"]},
        "search": {"samples": 6, "trials": 8},
        "evaluate": {"samples": 6},
    },
    "thorough": {
        "calibration": {"samples": 256},
        "quantize": {"method": "best"},
        "search": {"samples": 16, "trials": 30, "finals": 4},
        "evaluate": {"samples": 16},
    },
}

DISTILLED_BELOW = 4.0
"""`standard` takes the method `best` below so many bits. Above, `distill` hardly gains."""

WITHOUT_DATA = [{"data": "generated", "share": 5}, {"data": "python-calibration", "share": 1}]
"""A language model's `calibration.mix`. Real code is free, and small models write it poorly."""

LONGEST_WINDOW = 512
"""A longer window costs more for each token, and leaves fewer samples to tell plans apart."""
