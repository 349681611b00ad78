"""pyproject.toml and constraints.txt against what the source imports."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from itertools import chain
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


def by_name(lines):
    return {canonicalize_name(r.name): r for r in map(Requirement, lines)}


def imported_names():
    for file in (ROOT / "quantlab").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


@pytest.mark.slow
def test_the_source_imports_what_is_declared_and_nothing_else():
    providers = packages_distributions()
    names = set(imported_names()) - sys.stdlib_module_names - {"quantlab"}
    used = {name: set(map(canonicalize_name, providers.get(name, []))) for name in names}
    required = by_name(PROJECT["dependencies"]).keys()
    allowed = required | by_name([*EXTRAS["postgres"], *EXTRAS["harness"]]).keys()
    assert sorted(name for name in names if not used[name] & allowed) == []
    assert required - set().union(*used.values()) == set()


def test_every_dependency_is_pinned_within_its_range():
    pins = by_name((ROOT / "constraints.txt").read_text().splitlines()[1:])
    declared = by_name([*PROJECT["dependencies"], *chain(*EXTRAS.values())])
    for name in declared.keys() - {"quantlab"}:
        (pin,) = pins[name].specifier
        assert pin.version in declared[name].specifier, name
