"""What is fuzzed: each function takes any bytes, and may raise nothing but an `InputError`."""

import json
from contextlib import suppress
from pathlib import Path

from quantlab.mil.read import MANIFEST, read_package
from quantlab.mil.text import read_program
from quantlab.mil.validate import validate
from quantlab.models.inspect import inspect_model
from quantlab.models.inspect.recipe import write_recipe
from quantlab.models.inspect.summary import summarize
from quantlab.support.errors import InputError

SEPARATOR = b"\n--weight.bin--\n"

_ITEMS = {"model": {"path": "model.mlmodel"}, "weights": {"path": "weights"}}


def text(data: bytes, folder: Path) -> None:
    """MIL text or a printed torch graph, read strictly and then as `quantlab inspect` reads it."""
    with suppress(InputError):
        read_program(data)
    path = folder / "dump.txt"
    path.write_bytes(data)
    _inspect(path)


def blobs(data: bytes, folder: Path) -> None:
    """A package's protobuf, `SEPARATOR`, and its weight file, so that either can be at fault."""
    path = folder / "model.mlpackage"
    if not path.exists():
        (path / "Data/weights").mkdir(parents=True)
        manifest = {"rootModelIdentifier": "model", "itemInfoEntries": _ITEMS}
        (path / MANIFEST).write_text(json.dumps(manifest))
    spec, _, weights = data.partition(SEPARATOR)
    (path / "Data/model.mlmodel").write_bytes(spec)
    (path / "Data/weights/weight.bin").write_bytes(weights)
    package = read_package(path)
    with suppress(InputError):
        validate(package)
    for constant in package.literals():
        if constant.blob:
            constant.array()
    _inspect(path)


def _inspect(path: Path) -> None:
    report = inspect_model(path)
    json.dumps(report.to_json(), allow_nan=False)
    summarize(report)
    write_recipe(report)


READERS = {"text": text, "blobs": blobs}
