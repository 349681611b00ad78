"""Checks on the layout of weight files. They read the 64-byte records, never the data."""

from pathlib import PurePosixPath

from quantlab.mil.blobs import ALIGNMENT, WEIGHT_FILE, BlobFile, footprint, inside
from quantlab.mil.package import Package
from quantlab.mil.read import MANIFEST, has_manifest, read_manifest
from quantlab.mil.validate.scope import Fault
from quantlab.mil.values import Constant
from quantlab.support.errors import InputError

_FOLDER = PurePosixPath(WEIGHT_FILE).parent


def check_blobs(package: Package) -> None:
    records: dict[str, set[int]] = {}
    for function in package.functions:
        for op in function.ops:
            for literal in op.literals():
                if not (blob := literal.blob):
                    continue
                try:
                    _check_blob(literal, blob, package, records)
                except Fault as fault:
                    raise Fault(f"the {op} {fault}") from None
                except InputError as error:
                    raise Fault(f"the {op} has a bad blob: {str(error).rstrip('.')}") from None
    if records and has_manifest(package.path):
        _check_listed(package)


def _check_blob(
    literal: Constant, blob: tuple[str, int], package: Package, records: dict[str, set[int]]
) -> None:
    name, offset = blob
    if name not in records:
        if PurePosixPath(name).parent != _FOLDER:
            raise Fault(f"keeps its values in '{name}', which is not in {_FOLDER}")
        records[name] = _record_offsets(package.blobs.file(name))
    if offset not in records[name]:
        raise Fault(f"points to offset {offset} of '{name}', where no blob starts")
    code, size, _, padding = package.blobs.file(name).record(offset)
    dtype, count = literal.type.dtype, literal.size
    if code != dtype.blob or size != dtype.byte_count(count):
        raise Fault(f"declares {literal.type}, but its blob has {size} bytes of dtype code {code}")
    # Files from before there were narrow types leave junk in this field.
    if dtype.bits < 8 and padding != (expected := size * 8 - count * dtype.bits):
        raise Fault(f"has a blob with {padding} padding bits, where there should be {expected}")


def _record_offsets(file: BlobFile) -> set[int]:
    """Follow the blobs from the first to the last; each record comes after the last one's data."""
    offsets = set()
    offset = ALIGNMENT
    while offset < file.size:
        _, size, start, _ = file.record(offset)
        if start % ALIGNMENT:
            raise Fault(f"uses {file.path.name}, whose blob at {offset} is not aligned")
        if start < offset + ALIGNMENT:
            raise Fault(f"uses {file.path.name}, whose blob at {offset} overlaps what precedes it")
        offsets.add(offset)
        offset = start - ALIGNMENT + footprint(size)
    if len(offsets) != file.count:
        raise Fault(
            f"uses {file.path.name}, which counts {file.count} blobs but has {len(offsets)}"
        )
    return offsets


def _check_listed(package: Package) -> None:
    _, items = read_manifest(package.path)
    listed = {inside(package.path, f"Data/{item['path']}") for item in items.values()}
    if inside(package.blobs.root, _FOLDER.name) not in listed:
        raise Fault(f"{MANIFEST} does not list the folder of weights")
