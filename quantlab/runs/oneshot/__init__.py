"""Build and run the recipe for the best package of a size, from a model and a few options."""

import json
import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ByteSize, TypeAdapter, ValidationError

from quantlab.fitting.methods import BEST
from quantlab.mil.versions import parse_os
from quantlab.models.convert import LAYOUTS, RUNTIMES
from quantlab.runs.data import open_task
from quantlab.runs.goals import make_goal
from quantlab.runs.model import FloatModel, open_float_model, open_source
from quantlab.runs.oneshot import weights_alone
from quantlab.runs.oneshot.efforts import DISTILLED_BELOW, EFFORTS, LONGEST_WINDOW, WITHOUT_DATA
from quantlab.runs.oneshot.formats import schemes_for
from quantlab.runs.pipeline import Result, run_recipe
from quantlab.runs.recipe import RecipeFile, load_recipe
from quantlab.runs.recipe.search import SearchConfig
from quantlab.search.space import Space, make_space
from quantlab.support.amounts import counted
from quantlab.support.errors import InputError, QuantlabWarning, recorded_warnings, unknown
from quantlab.support.files import scratch_folder
from quantlab.tasks.data.source import GENERATED, HELD_OUT, DataSource
from quantlab.tasks.task import Task
from quantlab.weights.rotation import can_rotate
from quantlab.weights.schemes import parse_scheme

Keys = dict[str, Any]

_SITE_BYTES = 1000
_RECORD_BYTES = 16_000
"""The most that quantizing adds to a program: an op for each site, and the provenance."""


@dataclass(frozen=True)
class Request:
    """The flags of `quantize`. Exactly one of `bits` and `size` is given."""

    model: str
    bits: float | None = None
    size: str | None = None
    compute: str | None = None
    data: str | None = None
    tokenizer: str | None = None
    layout: str | None = None
    effort: str = "standard"
    memory: str | None = None
    os: str | None = None
    repair: bool = False
    protect: bool = True
    unsigned_codes: bool = False
    trust_remote_code: bool = False
    pipeline: str | Callable[..., Any] | None = None
    experimental: bool = False

    def __post_init__(self) -> None:
        if self.bits is not None and not 0 < self.bits <= 32:
            raise InputError(f"--bits is {self.bits:g}; give the bits per weight, such as 4.5.")
        if self.effort not in EFFORTS:
            raise unknown("effort", self.effort, EFFORTS)
        if self.layout not in (None, *LAYOUTS, *RUNTIMES):
            raise unknown("layout", self.layout, dict.fromkeys([*LAYOUTS, *RUNTIMES]))
        for value, parse in ((self.size, parse_size), (self.os, parse_os)):
            if value is not None:
                parse(value)
        if self.experimental and parse_os(self.os or "ios18") < 18:
            raise InputError("the formats of --experimental need iOS 18; raise --os.")
        if self.pipeline is not None and self.data is None:
            raise InputError("--pipeline needs samples to run on; give them as --data.")
        if self.data is not None:
            _ = DataSource(self.data, is_reserved=self.data == GENERATED).kind


def parse_size(text: str) -> int:
    if re.fullmatch(r"[\d.]+ ?[kmgt]i?b", text.strip().lower()):
        with suppress(ValidationError):
            if 0 < (size := TypeAdapter(ByteSize).validate_python(text.strip())) < 1e15:
                return size
    raise InputError(f"'{text}' is not a size; give one with a unit, such as 900MB or 1.2GB.")


def outline(request: Request) -> RecipeFile:
    """The recipe as far as the flags decide it. It is enough to open the model."""
    return _checked(_given(request))


def run_folder(out: Path) -> Path:
    """Beside the output."""
    out = out.resolve() if out.name in ("", "..") else out
    if not out.name:
        raise InputError(f"the run's folder cannot lie beside {out}; give another --out.")
    return out.with_name(out.name.removesuffix(".mlpackage") + ".run")


def run_request(request: Request, folder: Path, force: bool) -> Result:
    # Opening the model here warns of nothing that the run will not.
    with recorded_warnings(), warnings.catch_warnings(action="ignore", category=QuantlabWarning):
        keys, notes = _recipe(request)
    return run_recipe(_checked(keys), folder, force, notes)


def _recipe(request: Request) -> tuple[Keys, list[str]]:
    """The recipe's keys, and what to warn of."""
    keys = _given(request)
    if request.data is None and _is_language_model(keys):
        keys["calibration"] = {"mix": deepcopy(WITHOUT_DATA)}
    model = _open(request, keys)
    if request.experimental and any(map(can_rotate, model.partition.free)):
        keys["quantize"]["rotate"] = True
        model = _open(request, keys)
    space = make_space(model.partition, model.schemes)
    if space.partition.package.os >= 18 and ("calibration" in keys or request.experimental):
        space = _near_the_size(request, space)
    if "calibration" in keys:
        return _with_data(request, keys, space)
    goal = make_goal(SearchConfig.model_validate({"budget": _budget(request, space)}), space)
    rules = weights_alone.rules_within(space, goal.high)
    os = model.partition.package.os
    keys["target"]["os"] = f"ios{os}"
    keys["quantize"] |= {"scheme": weights_alone.UNRULED, "rules": rules}
    note = (
        "there is no data, so the bits are allocated from the weights alone, and the loss is not "
        "measured. Samples in --data give a far better package; a language model needs only "
        "--tokenizer."
    )
    raised = f"the schemes need iOS {os}, so the package is raised from iOS {model.source.os}."
    return keys, [note, *[raised] * (request.os is None and os > model.source.os)]


def _near_the_size(request: Request, space: Space) -> Space:
    partition = space.partition
    size = _bytes(request, space)
    options = request.compute, request.effort == "quick", request.experimental
    return make_space(partition, list(map(parse_scheme, schemes_for(partition, size, *options))))


def _bytes(request: Request, space: Space) -> int:
    return parse_size(request.size) if request.size else space.bytes_at(request.bits or 0)


def _given(request: Request) -> Keys:
    keys = {
        "model": request.model,
        "pipeline": request.pipeline,
        "tokenizer": request.tokenizer,
        "convert": request.layout and {"layout": request.layout},
        "target": {
            "os": request.os or ("ios18" if request.experimental else None),
            "compute": request.compute,
        },
        "repair": request.repair or None,
        "calibration": request.data and {"data": request.data},
        "quantize": {"protect": request.protect, "unsigned_codes": request.unsigned_codes},
        "memory": request.memory,
        "trust_remote_code": request.trust_remote_code,
    }
    return {key: value for key, value in keys.items() if value is not None}


def _checked(keys: Mapping[str, Any]) -> RecipeFile:
    """The user's paths are relative to the working folder, as those of overrides are. The sections
    that name none go in the file, where no folder called `generated` or `held-out` lies."""
    names = ("calibration", "evaluate") if "mix" in keys.get("calibration", {}) else ("evaluate",)
    with scratch_folder() as scratch:
        path = scratch / "quantize.yaml"
        path.write_text(json.dumps({name: keys[name] for name in names if name in keys}))
        return load_recipe(path, {key: value for key, value in keys.items() if key not in names})


def _open(request: Request, keys: Keys) -> FloatModel:
    """As a search of this size would. The size decides whether an old package keeps its OS."""
    file, megabytes = _checked(keys), request.size and parse_size(request.size) / 1e6
    budget = {"bits_per_weight": request.bits, "megabytes": megabytes}
    update = {"search": SearchConfig.model_validate({"budget": budget})}
    return open_float_model(replace(file, recipe=file.recipe.model_copy(update=update)))


def _is_language_model(keys: Keys) -> bool:
    """A package from elsewhere is one if its tokenizer is known, and the task can feed it."""
    package, _ = open_source(_checked(keys).recipe)
    if declared := package.metadata.get("quantlab.task"):
        return declared == "causal-lm"
    try:
        open_task(_checked(keys | {"task": "causal-lm"}).recipe, package)
    except InputError:
        if "tokenizer" in keys:
            raise
        return False
    return True


def _with_data(request: Request, keys: Keys, space: Space) -> tuple[Keys, list[str]]:
    recipe = _checked(keys).recipe
    task, loaded = open_task(recipe, space.partition.package)
    for section, own in deepcopy(EFFORTS[request.effort]).items():
        keys[section] = keys.get(section, {}) | own
    calibration, search, evaluate = keys["calibration"], keys["search"], keys["evaluate"]
    search["budget"] = _budget(request, space)
    search["schemes"] = [scheme.name for scheme in space.schemes]
    evaluate["data"] = HELD_OUT
    if request.effort == "standard" and space.bits(_bytes(request, space)) < DISTILLED_BELOW:
        keys["quantize"]["method"] = BEST
    if task.name == "causal-lm" and (task.input_length(loaded) or 0) > LONGEST_WINDOW:
        calibration["context"] = LONGEST_WINDOW
    calibration["samples"] = (
        calibration["samples"] * task.calibration_samples // Task.calibration_samples
    )
    for section in (search, evaluate):
        section["samples"] = section["samples"] * task.search_samples // Task.search_samples
    if recipe.generates:
        return keys, []
    needed = sum(section["samples"] for section in (calibration, search, evaluate))
    source = replace(recipe.sources[0], needed=needed)
    total = len(task.read(source, "calibration", calibration.get("context")).samples)
    return keys, _shrink(keys, total)


def _shrink(keys: Keys, total: int) -> list[str]:
    """Fit the counts to the data, and return a warning if that weakens the package.

    Trials are dropped if no samples would be left to test them.
    """
    calibration, search, evaluate = keys["calibration"], keys["search"], keys["evaluate"]
    if total < 3:
        raise InputError(
            f"{calibration['data']} has {counted(total, 'sample')}, and at least 3 are needed, to "
            "calibrate, to search and to score; give more data."
        )
    wanted, has_trials = calibration["samples"], search["trials"] > 1
    enough = wanted + 2 * search["samples"] + evaluate["samples"] + 3
    if total >= enough:
        return []
    search |= {"samples": 1, "trials": 1, "finals": 0}
    evaluate["samples"] = min(evaluate["samples"], max(1, total // 5))
    calibration["samples"] = min(wanted, total - 1 - evaluate["samples"])
    cuts = [f"calibrates on {calibration['samples']:,}"] * (calibration["samples"] < wanted)
    cuts += ["tries only the allocation"] * has_trials
    note = (
        f"the data has {total:,} samples and this effort takes {enough:,}, so the run "
        f"{' and '.join(cuts)}; give more data."
    )
    return [note] if cuts else []


def _budget(request: Request, space: Space) -> Keys:
    """A budget limits the weights, so the program's own bytes come off a size."""
    if request.size is None:
        return {"bits_per_weight": request.bits}
    size, parts = parse_size(request.size), space.partition.package.parts.values()
    program = sum(part.spec.ByteSize() + _RECORD_BYTES for part in parts)
    room = size - program - _SITE_BYTES * len(space.sites)
    return {"megabytes": (max(room, min(size, space.smallest_bytes)) + 0.5) / 1e6}
