"""Find the heads and towers of a checkpoint that a conversion would leave out.

transformers loads the weights that fit a class and drops the rest, and a class may hold a tower
that the package's inputs never reach. A comparison of outputs sees neither.
"""

import re
from collections.abc import Callable, Collection, Iterable
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from quantlab.models.convert.checkpoint import stored_shapes


def unloaded_parts(model: Any, unexpected: Iterable[str], folder: Path) -> set[str]:
    """The checkpoint's modules and top-level matrices for which the model has no place.

    Old buffers do not count, and nor do layers past the number that the configuration asks for.
    """
    prefix, shapes, parts = f"{model.base_model_prefix}.", stored_shapes(folder), set()
    modules = {name.removeprefix(prefix) for name, _ in model.named_modules()}
    for key in unexpected:
        *path, last = key.removeprefix(prefix).split(".")
        if not path and len(shapes.get(key, ())) == 2:
            parts.add(last)
        elif "weight" in last:
            absent = [name for name in accumulate(path, "{}.{}".format) if name not in modules]
            parts.update(name for name in absent[:1] if not name.rpartition(".")[2].isdecimal())
    return parts


def unloaded_head(model: Any, architecture: str) -> set[str]:
    """The end of the checkpoint's class, such as `ForObjectDetection`, if the model lacks it."""
    return {
        head for head in re.findall(r"For[A-Z]\w*", architecture) if head not in str(type(model))
    }


def has_trained_pooler(model: Any, folder: Path) -> bool:
    """transformers gives random weights to a pooler that was never trained, as in DINO's ViT."""
    if not any("pooler." in name for name, _ in model.named_parameters()):
        return True
    return any("pooler." in key for key in stored_shapes(folder))


class _Reads(TorchFunctionMode):
    """Notes the id of each argument from which a tensor is computed."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(result)):
            self.ids.update(map(id, tree_leaves((args, kwargs))))
        return result


def unread_parts(model: torch.nn.Module, run: Callable[[], object]) -> set[str]:
    """The largest modules that hold layers, and of which `run` reads no weight."""
    with _Reads() as reads:
        run()
    return _unread(model, reads.ids)


def _unread(module: torch.nn.Module, read: Collection[int], path: str = "") -> set[str]:
    parts = set()
    for name, child in module.named_children():
        if any(id(parameter) in read for parameter in child.parameters()):
            # A list of layers may hold experts that one input does not reach.
            if not isinstance(child, torch.nn.ModuleList):
                parts |= _unread(child, read, f"{path}{name}.")
        elif not isinstance(child, torch.nn.Embedding) and any(
            parameter.ndim > 1 for parameter in child.parameters()
        ):
            parts.add(path + name)
    return parts
