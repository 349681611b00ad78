"""A model of several packages, such as an encoder and a decoder, taken as one."""

import hashlib
import os
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path

from quantlab.mil.package import Package
from quantlab.mil.read import read_package
from quantlab.support.errors import InputError


class Parts(Package):
    """Has the stages and functions of all its parts, but no `spec` or `blobs` of its own.

    `path` is the folder that holds them. Encoders come first, as they run first.
    """

    def __init__(self, parts: Mapping[str, Package]) -> None:
        order = sorted(parts, key=lambda name: ("encoder" not in name.lower(), name))
        self._parts = {name: parts[name] for name in order}
        self.path = Path(os.path.commonpath([p.path.absolute().parent for p in parts.values()]))
        self.stages = tuple(stage for part in self._parts.values() for stage in part.stages)

    @property
    def parts(self) -> Mapping[str, Package]:
        return self._parts

    @property
    def metadata(self) -> Mapping[str, str]:
        return {key: value for p in self._parts.values() for key, value in p.metadata.items()}

    @cached_property
    def digest(self) -> str:
        named = [(name, part.digest) for name, part in self._parts.items()]
        return hashlib.sha256(repr(named).encode()).hexdigest()


def joined(parts: Mapping[str, Package]) -> Package:
    """One part alone is a plain package."""
    return Parts(parts) if len(parts) > 1 else next(iter(parts.values()))


def file_names(package: Package) -> list[str]:
    """What a model's packages are called in a folder."""
    return [f"{name or 'model'}.mlpackage" for name in package.parts]


def packages_in(folder: Path) -> dict[str, Path]:
    """A folder's packages by name. A package goes before its compiled twin."""
    if not folder.is_dir() or folder.suffix in (".mlpackage", ".mlmodelc"):
        return {}
    found = (sorted(folder.glob(f"[!.]*{suffix}")) for suffix in (".mlmodelc", ".mlpackage"))
    return {path.stem: path for paths in found for path in paths}


def check_no_other_packages(folder: Path, own: Collection[str]) -> None:
    """Refuse to write parts beside a package that would then be read as one of them."""
    stems = {Path(name).stem for name in own}
    if others := [path for stem, path in packages_in(folder).items() if stem not in stems]:
        raise InputError(
            f"{others[0]} would be taken for a part of the model; choose another folder."
        )


def read_model(path: Path) -> Package:
    """A package, or the packages of a folder."""
    paths = packages_in(path) or {"": path}
    return joined({name: read_package(part) for name, part in paths.items()})
