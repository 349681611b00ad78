"""Opening a model on disk."""

import json
from contextlib import suppress
from pathlib import Path

from google.protobuf.message import DecodeError

from quantlab.mil.blobs import BlobStore, inside, is_fetched, read_fetched
from quantlab.mil.compiled import is_compiled, read_compiled
from quantlab.mil.package import Package
from quantlab.mil.proto import Message, model_pb
from quantlab.mil.values import AbsentWeights
from quantlab.support.errors import InputError, warn
from quantlab.support.files import user_path

MANIFEST = "Manifest.json"


def read_package(path: str | Path, *, needs_weights: bool = True) -> Package:
    """Read a package or compiled model that holds an ML Program, and check all its weights.

    Unless it `needs_weights`, a model whose weight file was never fetched has `AbsentWeights`.
    """
    path = user_path(path)
    caveats: tuple[str, ...] = ()
    try:
        if not path.exists():
            raise InputError(f"the model {path} does not exist; check the path.")
        if path.is_file() and is_compiled(path) and not (path.parent / "weights").is_dir():
            raise InputError(
                f"{path} is a dump, which has no weights. `quantlab inspect` reads it as it is, "
                "and `quantlab rebuild` makes a package of it with stand-in weights."
            )
        if is_compiled(path):
            spec, root, caveats = read_compiled(path)
        else:
            spec, root = _read_spec(path)
        package = Package(path, spec, BlobStore(root))
        if not package.functions:
            kinds = ", ".join(stage.kind for stage in package.stages)
            raise InputError(
                f"{path} is a legacy model ({kinds}), not an ML Program; convert its source "
                'again with coremltools and convert_to="mlprogram".'
            )
        if needs_weights or _has_weights(package):
            for constant in package.literals():
                if constant.blob:
                    constant.raw()
        else:
            package = Package(path, spec, AbsentWeights(root))
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}.") from error
    for caveat in caveats:
        warn(caveat)
    return package


def _has_weights(package: Package) -> bool:
    names = {constant.blob[0] for constant in package.literals() if constant.blob}
    return all(map(is_fetched, map(package.blobs.path, names)))


def has_manifest(path: Path) -> bool:
    """Whether a model has a manifest of its own, which a stray one in a compiled model is not."""
    return (path / MANIFEST).is_file() and not is_compiled(path)


def read_manifest(path: Path) -> tuple[str, dict[str, dict[str, str]]]:
    """The identifier of a package's root model, and every item by its identifier."""
    file = inside(path, MANIFEST)
    if not file.is_file():
        if inner := sorted(path.glob("[!.]*.mlpackage")):
            raise InputError(f"{path} is a folder of packages; give one, such as {inner[0]}.")
        if (path / "config.json").is_file():
            raise InputError(
                f"{path} is a Hugging Face model, not a package; run `quantlab convert` first."
            )
        raise InputError(f"{path} is not a Core ML package: it has no {MANIFEST}.")
    text = read_fetched(file)
    with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
        manifest = json.loads(text)
        root, items = manifest["rootModelIdentifier"], manifest["itemInfoEntries"]
        if root in items and all(isinstance(item["path"], str) for item in items.values()):
            return root, items
    raise InputError(f"{file} is damaged: it does not lead to a model. Copy the package again.")


def _read_spec(path: Path) -> tuple[Message, Path]:
    """The `Model` message, and the folder that its `@model_path` stands for."""
    if path.is_file():
        file = path
    else:
        root, items = read_manifest(path)
        file = inside(path, f"Data/{items[root]['path']}")
        if not file.is_file():
            raise InputError(f"the model file {file} is missing; copy the whole package again.")
    with suppress(DecodeError):
        spec = model_pb.Model.FromString(read_fetched(file))
        if spec.WhichOneof("Type"):
            return spec, file.parent
    raise InputError(
        f"{file} is not a Core ML model: it is damaged, cut off, nested past protobuf's limit, "
        "or another kind of file."
    )
