"""Loading a `.pt2` file without its pickled objects and compiled libraries.

That stops the common attacks but does not make the format safe: torch also evaluates the shape
expressions and guards in the file, and calls whatever the graph names.
"""

import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from unittest.mock import patch

import torch
from torch.export import ExportedProgram

from quantlab.support.errors import InputError, first_line
from quantlab.support.quiet import silenced
from quantlab.support.trust import is_trusted, untrusted

# torch loads these with `pickle` itself or as machine code, so `weights_only` has no say.
_CODE = re.compile(r"/aotinductor/|/(custom|opaque)_obj_", re.IGNORECASE)


def load_pt2(path: Path) -> tuple[ExportedProgram, torch.nn.Module]:
    try:
        with silenced(), _tensors_only(path):
            program = torch.export.load(path)
            return program, program.module()
    except InputError:
        raise
    except Exception as error:  # Unzipping, unpickling and deserializing each raise their own.
        raise InputError(
            f"torch cannot load {path} ({first_line(error)}); write it with torch.export.save."
        ) from error


@contextmanager
def _tensors_only(path: Path) -> Iterator[None]:
    if is_trusted():
        yield
        return
    with zipfile.ZipFile(path) as archive:
        if any(map(_CODE.search, archive.namelist())):
            raise untrusted(path)
    try:
        with patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"):
            yield
    except UnpicklingError as error:
        raise untrusted(path) from error
