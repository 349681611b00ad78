import pytest

from quantlab.mil.versions import parse_os
from quantlab.support.errors import InputError


def test_a_macos_stands_for_the_ios_with_the_same_core_ml():
    assert [parse_os(name) for name in ("macos12", "macOS 15", "macos26")] == [15, 18, 26]
    with pytest.raises(InputError, match="unknown OS"):
        parse_os("macos18")
