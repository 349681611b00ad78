"""Load a `.pt2` file, refusing pickled objects and compiled libraries.

That stops the common attacks but does not make the format safe: torch also evaluates the shape
expressions and guards in the file, and calls whatever the graph names.
"""

import os
import re
import zipfile
from pathlib import Path
from pickle import UnpicklingError

import torch
from torch.export import ExportedProgram

from quantlab.support.errors import InputError, first_line
from quantlab.support.quiet import silenced
from quantlab.support.trust import is_trusted, untrusted

# torch loads these with `pickle` itself or as machine code, so `weights_only` does not stop them.
_CODE = re.compile(r"/aotinductor/|/(custom|opaque)_obj_", re.IGNORECASE)
_WEIGHTS_ONLY = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"


def load_pt2(path: Path) -> tuple[ExportedProgram, torch.nn.Module]:
    try:
        with silenced():
            program = torch.export.load(path) if is_trusted() else _load_tensors_only(path)
            return program, program.module()
    except InputError:
        raise
    except Exception as error:  # Unzipping, unpickling and deserializing each raise their own.
        raise InputError(
            f"torch cannot load {path} ({first_line(error)}); write it with torch.export.save."
        ) from error


def _load_tensors_only(path: Path) -> ExportedProgram:
    with zipfile.ZipFile(path) as archive:
        if any(map(_CODE.search, archive.namelist())):
            raise untrusted(path)
    # `torch.export.load` has no `weights_only` argument, but it obeys this variable.
    previous, os.environ[_WEIGHTS_ONLY] = os.environ.get(_WEIGHTS_ONLY), "1"
    try:
        return torch.export.load(path)
    except UnpicklingError as error:
        raise untrusted(path) from error
    finally:
        del os.environ[_WEIGHTS_ONLY]
        if previous is not None:
            os.environ[_WEIGHTS_ONLY] = previous
