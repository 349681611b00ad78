"""What a sentence-transformers model does around its encoder, read from its `modules.json`.

The stages are written to be safe in fp16, as they are also converted into packages.
"""

import json
import re
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quantlab.support.cache import fingerprint
from quantlab.support.errors import InputError, first_line, unknown, warn
from quantlab.support.quiet import silenced
from quantlab.support.text_file import read_text_file
from quantlab.tasks.data.samples import array_digest
from quantlab.tasks.tokenizer import locate

_SETTINGS = ["modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"]

_SMALLEST = torch.finfo(torch.float16).tiny
_LOWEST = torch.finfo(torch.float16).min


def _average(states: Tensor, weights: Tensor) -> Tensor:
    shares = weights / weights.sum(1, keepdim=True).clamp(min=_SMALLEST)
    return (states * shares[:, :, None]).sum(1)


def _count(mask: Tensor) -> Tensor:
    return mask.sum(1, keepdim=True).clamp(min=1.0)


def _max(states: Tensor, mask: Tensor) -> Tensor:
    kept = mask[:, :, None]
    return (states * kept + (1 - kept) * _LOWEST).amax(1)


def _last(states: Tensor, mask: Tensor) -> Tensor:
    return _average(states, mask * (1 - F.pad(mask, (0, 1))[:, 1:]))


_MODES: dict[str, tuple[str, Callable[[Tensor, Tensor], Tensor]]] = {
    "cls": ("cls_token", lambda states, _: states[:, 0]),
    "max": ("max_tokens", _max),
    "mean": ("mean_tokens", _average),
    "mean_sqrt_len_tokens": (
        "mean_sqrt_len_tokens",
        lambda s, m: _average(s, m) * _count(m).sqrt(),
    ),
    "weightedmean": ("weightedmean_tokens", lambda s, m: _average(s, m.cumsum(1) * m / _count(m))),
    "lasttoken": ("lasttoken", _last),
}
"""Each mode's flag in older files, whose modes are joined in this order, and its function."""


class _Dense(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        sizes = config["in_features"], config["out_features"]
        self.linear = nn.Linear(*sizes, bias=config.get("bias", True))
        activation = config.get("activation_function", "torch.nn.Tanh")
        if not activation.startswith("torch.nn."):
            raise ValueError(f"the activation {activation} is not one of torch's")
        self.activation_function = getattr(nn, activation.rpartition(".")[2])()
        self.residual: nn.Module | None = None
        if config.get("use_residual"):
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        y = self.activation_function(self.linear(x))
        return y if self.residual is None else y + self.residual(x)


class _Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        x = x / x.abs().amax(-1, keepdim=True).clamp(min=_SMALLEST)
        return x / (x * x).sum(-1, keepdim=True).clamp(min=_SMALLEST).sqrt()


_STAGES: dict[str, Callable[[dict[str, Any]], nn.Module]] = {
    "Dense": _Dense,
    "Dropout": lambda _: nn.Identity(),
    "LayerNorm": lambda c: nn.Sequential(OrderedDict(norm=nn.LayerNorm(c["dimension"]))),
    "Normalize": lambda _: _Normalize(),
}


class Pooling(nn.Module):
    """From token states and a mask of ones and zeros, padded on the right, to one vector."""

    def __init__(self, modes: Sequence[str], stages: Sequence[nn.Module] = ()) -> None:
        super().__init__()
        self.modes = modes
        self.stages = nn.Sequential(*stages)

    def forward(self, states: Tensor, mask: Tensor, skipped: int = 0) -> Tensor:
        """The first `skipped` tokens are left out, but still count towards positions."""
        if skipped:
            states, mask = states[:, skipped:], mask[:, skipped:]
        pooled = [
            _average(states, (mask.cumsum(1) + skipped) * mask)
            if skipped and mode == "weightedmean"
            else _MODES[mode][1](states, mask.float())
            for mode in self.modes
        ]
        return self.stages(torch.cat(pooled, -1))

    @cached_property
    def digest(self) -> str:
        weights = {name: value.cpu().numpy() for name, value in self.state_dict().items()}
        kinds = [type(module).__name__ for module in self.modules()]
        return fingerprint(self.modes, kinds, array_digest(weights))


@dataclass(frozen=True)
class TextSettings:
    """`length` is the most tokens that the model is meant to see, if it says. `prompts` holds the
    model's prompts by name, and `prompt` is its default one."""

    length: int | None
    prompt: str | None
    prompts: Mapping[str, str]
    lowers_case: bool

    def chosen_prompt(self, asked: str | None, name: str) -> str:
        """`asked` is the text itself, or the name of one of the model's prompts."""
        listed = ", ".join(self.prompts)
        if asked is None:
            if self.prompt is None and listed:
                warn(
                    f"{name} lists prompts ({listed}) and none is chosen, so the sentences go in "
                    "bare; set `prompt` or --prompt to one of them, or to '' for none."
                )
            return self.prompt or ""
        if asked not in self.prompts and re.fullmatch(r"[\w.-]*\w", asked, re.ASCII):
            warn(
                f"{name} has no prompt named '{asked}' (it lists {listed or 'none'}), so that word "
                f"is joined to each sentence with no space; you may mean '{asked}: '."
            )
        return self.prompts.get(asked, asked)


def model_folder(name: str, with_stages: bool) -> Path:
    """A folder with the model's settings. The encoder's weights are not fetched."""
    place, revision = locate(name)
    if place.is_dir():
        return place
    from huggingface_hub import snapshot_download

    patterns = ["config.json", "*/config.json", *_SETTINGS, *["*/model.safetensors"] * with_stages]
    try:
        with silenced():
            return Path(snapshot_download(str(place), revision=revision, allow_patterns=patterns))
    except Exception as error:  # The hub's client raises many kinds, its HTTP library's included.
        raise InputError(
            f"cannot fetch the settings of {name} ({first_line(error)}); set `tokenizer` or "
            "--tokenizer to a hub id or a model folder."
        ) from error


def read_settings(folder: Path) -> TextSettings:
    encoder, model = (_json(folder / file, {}) for file in _SETTINGS[1:])
    listed = model.get("prompts") or {}
    if not isinstance(listed, dict) or not all(isinstance(t or "", str) for t in listed.values()):
        raise InputError(f"`prompts` in {folder / _SETTINGS[2]} must map names to text; mend it.")
    # sentence-transformers saves empty prompts for a model that has none.
    prompts = {key: text for key, text in listed.items() if text}
    default = listed.get(model.get("default_prompt_name"))
    lowers_case = bool(encoder.get("do_lower_case"))
    return TextSettings(encoder.get("max_seq_length"), default, prompts, lowers_case)


def pools_prompt(folder: Path) -> bool:
    """Whether a prompt's own tokens count in the pooling."""
    modules = [module for module in _json(folder / "modules.json", []) if isinstance(module, dict)]
    paths = (m.get("path", "") for m in modules if str(m.get("type")).endswith("Pooling"))
    return all(_json(folder / p / "config.json", {}).get("include_prompt", True) for p in paths)


def read_pooling(folder: Path, name: str) -> Pooling:
    modules = _json(folder / "modules.json", [])
    if not modules:
        warn(f"{name} has no modules.json to say how it is pooled, so its tokens are averaged.")
        return Pooling(["mean"])
    try:
        kinds = [module["type"].rpartition(".")[2] for module in modules]
        if kinds[:2] != ["Transformer", "Pooling"] or not _STAGES.keys() >= set(kinds[2:]):
            raise InputError(
                f"{name} has the stages {', '.join(kinds)}, but quantlab knows only a Transformer "
                f"and a Pooling followed by {', '.join(_STAGES)}. Convert it yourself with its "
                "pooling inside, and give quantlab the package."
            )
        folders = [folder / module["path"] for module in modules]
        stages = [_stage(kind, path) for kind, path in zip(kinds[2:], folders[2:], strict=True)]
        modes = _modes(folders[1] / "config.json")
    except InputError:
        raise
    except Exception as error:  # The files may be wrong in any way, and safetensors has its own.
        raise InputError(
            f"the stages of {name} cannot be read ({type(error).__name__}: {first_line(error)}); "
            "save the model again with sentence-transformers."
        ) from error
    return Pooling(modes, stages).requires_grad_(False).eval()


def _modes(path: Path) -> list[str]:
    if not path.is_file():
        raise InputError(f"{path} is missing; save the model again with sentence-transformers.")
    config = _json(path, {})
    flagged = [mode for mode, (flag, _) in _MODES.items() if config.get(f"pooling_mode_{flag}")]
    modes = config.get("pooling_mode") or flagged or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    for mode in modes:
        if mode not in _MODES:
            raise unknown("pooling mode", mode, _MODES)
    return modes


def _stage(kind: str, folder: Path) -> nn.Module:
    from safetensors.torch import load_file

    config = _json(folder / "config.json", {})
    for key in ("module_input_name", "module_output_name"):
        if config.get(key) not in (None, "sentence_embedding"):
            raise InputError(
                f"the stage {folder.name} works on {config[key]}, not on the pooled vector. "
                "Convert the model yourself, and give quantlab the package."
            )
    stage = _STAGES[kind](config)
    if stage.state_dict():
        if not (weights := folder / "model.safetensors").is_file():
            raise InputError(
                f"the stage {folder.name} has no model.safetensors. quantlab does not load pickled "
                "weights, which can run code; save the model again with sentence-transformers."
            )
        stage.load_state_dict(load_file(weights))
    return stage


def _json(path: Path, absent: Any) -> Any:
    """`absent` stands for a missing file, and shows which type the content must have."""
    try:
        content = json.loads(read_text_file(path)) if path.is_file() else absent
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not JSON: {first_line(error)}.") from error
    if type(content) is not type(absent):
        raise InputError(f"{path} is not as sentence-transformers writes it; save it again.")
    return content
