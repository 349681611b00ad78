import pytest

from quantlab.support.amounts import size_text


@pytest.mark.parametrize(
    ("count", "text"),
    [(None, "?"), (999, "999 B"), (2500, "2.50 kB"), (76_543_210, "76.5 MB"), (2e10, "20.0 GB")],
)
def test_a_size_is_in_decimal_units(count, text):
    assert size_text(count) == text
