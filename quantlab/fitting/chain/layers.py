"""Gather the statistics of each site in one pass, and run the methods of a step on it."""

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from quantlab.fitting.chain.steps import Step
from quantlab.fitting.methods.interface import Format, Layer
from quantlab.fitting.methods.settings import Settings
from quantlab.fitting.statistics import gradients
from quantlab.fitting.statistics.gradients import Profile
from quantlab.fitting.statistics.hessians import input_statistics
from quantlab.fitting.statistics.matrices import has_bfloat16
from quantlab.fitting.statistics.statistics import Statistics
from quantlab.fitting.statistics.taps import find_lookups, find_taps
from quantlab.runtime.executor import Weights
from quantlab.runtime.quantizers import has_quantizers
from quantlab.runtime.saved_work import saved_work
from quantlab.support.cache import cached, fingerprint, reading
from quantlab.support.errors import InputError, warn
from quantlab.tasks.data.samples import Dataset
from quantlab.tasks.runner import Runner
from quantlab.tasks.task import Task
from quantlab.weights.schemes import Scheme
from quantlab.weights.sites import Site

Seen = tuple[int, int]
"""How many rows calibration gave a site, and how many inputs each had."""


@dataclass(frozen=True)
class Calibration:
    """The inputs of calibration. `runner` runs the float model, whose weights are `sites`."""

    runner: Runner
    task: Task
    data: Dataset
    sites: Sequence[Site]
    seed: int = 0
    negative_scales: bool = False
    shrinkage: bool = True
    settings: Settings = Settings()  # noqa: RUF009

    @cached_property
    def key(self) -> str:
        """Identifies the model, the functions of it that run, the data and any accelerator."""
        package, device = self.runner.model.package, self.runner.model.device.type
        functions = [package.functions.index(e.function) for e in self.runner.executors]
        accelerator = [] if device == "cpu" else [device]
        stacks = [site.name for site in self.sites if site.layout.stacked]
        return fingerprint(package.digest, functions, self.data.digest, *accelerator, *stacks)

    def entry_key(self, key: str) -> str:
        """The cache's name for a result that depends on how gradients are computed: in bfloat16,
        or through quantized activations. `key` leaves that out, because a study stores it."""
        if has_quantizers(self.runner.model.package.functions):
            key = fingerprint(key, "straight through")
        return fingerprint(key, "bfloat16") if has_bfloat16(self.runner.model.device) else key

    @property
    def profile_key(self) -> str:
        names = [site.name for site in self.sites]
        return fingerprint(gradients.VERSION, self.key, self.task.name, names, self.seed)

    @cached_property
    def profile(self) -> Profile:
        return Profile(self._profile_folder / "arrays.npz", self.runner.model.device)

    @property
    def profile_seconds(self) -> tuple[float, float]:
        """The wall and CPU time that the gradients took when they were first computed."""
        with reading(self._profile_folder) as folder:
            wall, cpu = json.loads((folder / "seconds.json").read_text())
        return wall, cpu

    @cached_property
    def _profile_folder(self) -> Path:
        def write(out: Path) -> None:
            out.mkdir()
            inputs = self.runner, self.task, self.data.samples, self.sites, self.seed
            with saved_work(name) as saved:
                gradients.write_profile(out / "arrays.npz", *inputs, saved)
            (out / "seconds.json").write_text(json.dumps(saved.seconds))

        name = f"gradients/{self.entry_key(self.profile_key)}"
        return cached(name, write)

    def with_settings(self, settings: Settings) -> "Calibration":
        """Itself if it has them, so that what it has read is kept."""
        return self if settings == self.settings else replace(self, settings=settings)

    def format_of(self, site: Site, scheme: Scheme) -> Format:
        dtype = np.dtype(site.dtype.numpy)
        return Format(scheme, scheme.groups(site.layout), dtype, self.negative_scales)

    def needs_profile(self, step: Step) -> bool:
        has_ties = "lookups" in step.needs and any(map(is_tied, self.sites))
        return has_ties or "weighted inputs" in step.needs or step.kind == "rescales"


def is_tied(site: Site) -> bool:
    return bool(find_lookups(site)) and any(tap.problems == 1 for tap in find_taps(site))


def site_statistics(
    calibration: Calibration,
    step: Step,
    sites: Sequence[Site],
    weights: Weights | None = None,
    float_weights: Weights | None = None,
    done: Collection[Site] = (),
) -> Iterator[tuple[Site, Statistics | None]]:
    """Each site with the statistics that a step needs; see `input_statistics` for the rest."""
    early = [s for s in sites if not step.needs_data or ("lookups" in step.needs and is_tied(s))]
    yield from ((site, None) for site in early)
    if not step.needs_data:
        return
    for group, statistics in input_statistics(
        calibration.runner,
        calibration.data.samples,
        [site for site in sites if site not in early],
        weights=weights,
        profile=calibration.profile if "weighted inputs" in step.needs else None,
        float_weights=float_weights,
        done=done,
    ):
        for site in group:
            # Correcting the head would spoil the rows for their lookups.
            is_head = statistics is not None and is_tied(site)
            yield site, replace(statistics, drift=None) if statistics and is_head else statistics


def through(step: Step, layer: Layer) -> Layer:
    for method in step.methods:
        given = replace(layer, codes=None) if method.kind == "encodes" else layer
        before = given.weight.clone() if method.kind == "own" else None
        layer = method(given)
        if not isinstance(layer, Layer):
            raise InputError(
                f"the method {method.name} returned a {type(layer).__name__}; it must return a "
                "layer, such as `layer.with_weight(weight)`."
            )
        if before is not None and layer is given and not torch.equal(before, layer.weight):
            layer = layer.with_weight(layer.weight)  # It was changed in place.
    return layer


def seen_by(layer: Layer) -> Seen:
    statistics = layer.statistics
    return (statistics.count, statistics.hessian.shape[-1]) if statistics else (0, 0)


def warn_of_few_rows(seen: dict[Site, Seen]) -> None:
    if starved := [site for site, (rows, inputs) in seen.items() if rows < inputs]:
        rows, inputs = seen[starved[0]]
        warn(
            f"calibration gives {len(starved)} site(s) fewer rows than layer inputs "
            f"('{starved[0].name}': {rows} rows, {inputs} inputs), so they may be overfitted; "
            "give more calibration data."
        )
