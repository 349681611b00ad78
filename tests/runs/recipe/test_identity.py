"""A sweep finds its finished cells by their recipes, so a new key must not show in an old one."""

from quantlab.runs.recipe.schema import Recipe
from quantlab.runs.sweep.cells import _PATHS
from quantlab.support.cache import fingerprint


def test_keys_that_are_not_set_leave_a_stored_cell_its_identity():
    """If this fails, leave the new key out in `_PATHS`, and count it only where it is set."""
    every_section = {
        "model": "m",
        "convert": {},
        "interface": {},
        "calibration": {"data": "a"},
        "evaluate": {"data": "b"},
        "quantize": {"rules": [{"name": "*", "scheme": "int8"}]},
        "search": {"budget": {"megabytes": 1}},
        "baselines": ["int4"],
    }
    keys = Recipe.model_validate(every_section).model_dump(mode="json", exclude=_PATHS)
    assert fingerprint(keys) == "88469bce36ad9a7d7ad81337"
