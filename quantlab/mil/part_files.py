"""The files that lie beside the packages of a model in parts, such as ANEMLL's `meta.yaml`."""

import io
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from quantlab.mil.package import Package
from quantlab.mil.parts import packages_in
from quantlab.support import filenames
from quantlab.support.errors import InputError, first_line
from quantlab.support.text_file import read_text_file

META = "meta.yaml"

_ROLES = {"embeddings": "lut_embeddings", "ffn": "lut_ffn", "lm_head": "lut_lmhead"}
"""The keys of `meta.yaml` that name files, in running order, with those that give their bits."""

_USUAL_NAMES = {"embeddings": "embeddings", "ffn": "FFN_PF", "lm_head": "lm_head"}

_OTHER_MODELS = (".bin", ".gguf", ".mlmodel", ".onnx", ".pt", ".pt2", ".safetensors", ".zip")


def folder_of(package: Package) -> Path | None:
    """The folder that is the model, if it has several packages and the folder holds no others."""
    own = {part.path.absolute() for part in package.parts.values()}
    is_whole = len(own) > 1 and own == {p.absolute() for p in packages_in(package.path).values()}
    return package.path if is_whole else None


def parameters(package: Package) -> Mapping[str, Any]:
    """Those of the model's `meta.yaml`; empty if it has none."""
    return _parameters_in(_read_meta(package))


def listed_parts(package: Package) -> list[str]:
    """The parts that `meta.yaml` names, in running order; empty if it does not name them all."""
    by_role = _by_role(package, parameters(package))
    return [name for names in by_role.values() for name in names]


def files_beside(source: Package, written: Package) -> dict[str, bytes]:
    """What belongs beside `written`, which was made from `source`: all that lies beside that, but
    for other forms of the model and a run's outputs."""
    if (folder := folder_of(source)) is None:
        return {}
    files = {
        path.name: path.read_bytes()
        for path in sorted(folder.glob("[!.]*"))
        if path.is_file()
        and path.name not in filenames.OF_A_RUN
        and path.suffix not in _OTHER_MODELS
    }
    meta = _read_meta(source)
    if by_role := _by_role(source, said := _parameters_in(meta)):
        for role, names in by_role.items():
            said[role] = f"{_without_chunk(names[0])}.mlpackage"
            said[_ROLES[role]] = _palette_bits(written.parts[name] for name in names) or "none"
            said.pop(f"{_ROLES[role]}_per_channel", None)
        YAML().dump(meta, text := io.BytesIO())
        files[META] = text.getvalue()
    return files


def holds(path: Path, data: bytes) -> bool:
    return path.is_file() and path.read_bytes() == data


def _read_meta(package: Package) -> Any:
    folder = folder_of(package)
    if folder is None or not (folder / META).is_file():
        return None
    text = read_text_file(folder / META)
    try:
        return YAML().load(text)
    except (YAMLError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{folder / META} is not YAML ({first_line(error)}); mend it.") from error


def _parameters_in(meta: Any) -> dict[str, Any]:
    for key in ("model_info", "parameters"):
        meta = meta.get(key) if isinstance(meta, dict) else None
    return meta if isinstance(meta, dict) else {}


def _by_role(package: Package, said: Mapping[str, Any]) -> dict[str, list[str]]:
    if "model_prefix" not in said and not said.keys() >= _ROLES.keys():
        return {}
    found = {}
    for role, bits in _ROLES.items():
        # Early files name no packages, and their readers build the names.
        lut = f"_lut{said[bits]}" if str(said.get(bits)).isdecimal() else ""
        name = str(said.get(role) or f"{said.get('model_prefix')}_{_USUAL_NAMES[role]}{lut}")
        stem = _without_chunk(re.sub(r"\.(mlmodelc|mlpackage)$", "", name))
        found[role] = sorted(
            (own for own in package.parts if _without_chunk(own) == stem), key=_chunk
        )
        totals = (int(n) for own in found[role] for n in re.findall(r"_chunk_\d+of(\d+)$", own))
        count = str(said.get("num_chunks", max(totals, default=1))) if role == "ffn" else "1"
        chunks = [_chunk(own) for own in found[role]]
        if count != str(len(chunks)) or chunks != list(range(1, len(chunks) + 1)):
            raise InputError(
                f"{package.path / META} lists {count} package(s) named {stem}, but the folder has "
                f"{', '.join(found[role]) or 'none'}; copy the model again, or mend that file."
            )
    return found


def _without_chunk(name: str) -> str:
    return re.sub(r"_chunk_\d+of\d+$", "", name)


def _chunk(name: str) -> int:
    return int(found[1]) if (found := re.search(r"_chunk_(\d+)of\d+$", name)) else 1


def _palette_bits(parts: Iterable[Package]) -> int | None:
    """The bits of the compressed weights, if they are all palettes of one width."""
    widths: set[int | None] = set()
    for function in (function for part in parts for function in part.functions):
        for op in function.ops:
            if op.type == "constexpr_lut_to_dense":
                shape = function.type_of(op.argument("lut") or "").fixed_shape
                widths.add(int(math.log2(shape[-2 if len(shape) > 1 else 0])))
            elif op.is_constant and op.type != "const":
                # Scales may follow a palette, or make its table.
                links = (function.producers.get(name) for name in op.reads())
                near = [*links, *(reader for reader, _ in function.consumers(op.output))]
                widths |= set() if any(o and "lut" in o.type for o in near) else {None}
    return widths.pop() if len(widths) == 1 else None
