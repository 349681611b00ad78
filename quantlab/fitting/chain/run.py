"""Take a plan through a chain of methods. Each step is validated, undone if it raises the loss, and
cached, so a killed run resumes from its last finished step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantlab.fitting.chain import layers
from quantlab.fitting.chain.candidates import Candidates
from quantlab.fitting.chain.layers import Calibration
from quantlab.fitting.chain.network import SiteNetwork
from quantlab.fitting.chain.scorer import WeightScorer
from quantlab.fitting.chain.state import ChainState, Record, load_state, save_state
from quantlab.fitting.chain.steps import ROUNDING, Step, candidate_step
from quantlab.fitting.methods.settings import Settings
from quantlab.fitting.statistics.matrices import decoded_weight, kept_codes
from quantlab.fitting.statistics.statistics import Statistics
from quantlab.fitting.statistics.vectors import find_vectors
from quantlab.mil.write import Replacement, StoredConstant
from quantlab.runtime.accelerators import repeatable
from quantlab.runtime.saved_work import SavedWork, saved_work
from quantlab.support import progress
from quantlab.support.cache import cached, fingerprint, reading
from quantlab.support.errors import warn
from quantlab.support.files import scratch_folder
from quantlab.tasks.data.samples import Dataset
from quantlab.weights.plan import Plan, changes
from quantlab.weights.schemes import Codes, Scheme
from quantlab.weights.sites import Site
from quantlab.weights.write import rounded

_VERSION = 5
"""Part of the cache key: raise it when the same steps would give another state."""

_VALIDATION_SHARE = 16

_RESCALING_ALLOWANCE = 2.0
"""Channels are rescaled for the codes that `gptq` will choose, which plain rounding says little
about. So where `gptq` follows, the step is undone only if it raises the loss by this factor."""


@dataclass(frozen=True)
class ChainResult:
    """A plan's weights after a chain of methods."""

    state: ChainState

    def codes(self, site: Site, scheme: Scheme) -> Codes:
        return self.state.codes.get(site) or rounded(site, scheme)

    def method_of(self, site: Site, scheme: Scheme) -> str:
        return self.state.methods.get(site, ROUNDING.name)

    def replacements(self) -> list[Replacement]:
        """The gains and biases that changed."""
        return [
            Replacement(v.ops, partial(StoredConstant, "const", {"val": (values, v.dtype)}))
            for v, values in self.state.vectors.items()
        ]


def split_off(data: Dataset) -> tuple[Dataset, Dataset]:
    """Split the data into samples to fit a chain on, and a few to validate its steps on."""
    count = len(data.samples)
    held = min(count // 2, max(2, round(count / _VALIDATION_SHARE)))
    chosen = {int((index + 0.5) * count / held) for index in range(held)}
    fitted, checked = (
        replace(data, samples=[s for i, s in enumerate(data.samples) if (i in chosen) == is_held])
        for is_held in (False, True)
    )
    return fitted, checked


def fit_plan(
    calibration: Calibration,
    validation_samples: Dataset,
    steps: Sequence[Step],
    plan: Plan,
    candidates: Candidates | None = None,
) -> ChainResult:
    """A search's `candidates` for the plan replace the chain's codes if their loss is lower."""
    schemes = {s: to for s, to in changes(plan).items() if to.has_codes}
    formats = {site: calibration.format_of(site, scheme) for site, scheme in schemes.items()}
    runner = calibration.runner
    vectors = find_vectors(runner.model.package.functions, [*calibration.sites, *plan])
    if not validation_samples.samples:
        warn(
            "one calibration sample leaves none for validation, so no step is checked and nothing "
            "is distilled; give more calibration data."
        )
        steps = [step for step in steps if step.kind != "tunes"]
    # If the candidates are the chain's own result, they need not be fitted again.
    is_their_step = candidates is not None and list(steps) == [candidates.step]
    is_usual = calibration.settings == Settings()
    is_fitted = is_their_step and is_usual and bool(validation_samples.samples)
    if is_fitted:
        steps = []
    names = {site.name: scheme.name for site, scheme in schemes.items()}
    fitted_on = calibration.profile_key, validation_samples.digest, calibration.negative_scales
    settings = vars(calibration.settings), calibration.shrinkage
    key: str | None = calibration.entry_key(fingerprint(_VERSION, fitted_on, names, settings))
    state = ChainState()
    with scratch_folder() as scratch, repeatable(runner.model.device):
        scorer = WeightScorer(runner, runner, calibration.task, validation_samples.samples, scratch)
        checker = scorer if validation_samples.samples else None
        network = partial(SiteNetwork, calibration, formats, vectors, checker)
        for step in (ROUNDING, *(step for step in steps if step != ROUNDING)):
            is_refitted = step.kind == "rescales" and candidate_step(steps).needs_data
            allowance = _RESCALING_ALLOWANCE if is_refitted else 1.0
            key = fingerprint(key, step.identity, allowance) if key and step.identity else None
            take = partial(_take, calibration, step, network, state, allowance)
            if key is None:
                state = take(SavedWork(None))
            else:
                with reading(cached(f"steps/{key}.npz", partial(_save, take, key))) as entry:
                    state = load_state(entry, schemes, vectors)
        if all(step.kind != "prepares" for step in steps):
            state = _or_rounding(state)
        if candidates and checker:
            state = _or_candidates(candidates, schemes, network, is_fitted, state)
    for index, record in enumerate(state.records):
        if not record.kept:
            best = ChainState(records=state.records[:index]).loss
            warn(
                f"the step {record.step} raised the validation {calibration.task.objective} from "
                f"{best:.4g} to {record.loss:.4g}, so it was undone."
            )
    layers.warn_of_few_rows(state.seen)
    return ChainResult(state)


def _save(take: Callable[[SavedWork], ChainState], key: str, out: Path) -> None:
    with saved_work(key) as saved:
        save_state(take(saved), out)


def _take(
    calibration: Calibration,
    step: Step,
    network_of: Callable[[ChainState, SavedWork], SiteNetwork],
    before: ChainState,
    allowance: float,
    saved: SavedWork,
) -> ChainState:
    """The state after a step or, if that is over `allowance` times as bad, the one before it."""
    records = before.records
    if calibration.needs_profile(step) and all(r.step != "gradients" for r in records):
        records += (Record("gradients", before.loss, True, *calibration.profile_seconds),)
        saved.begin()
    network = network_of(before.copy(), saved)
    if step.kind in ("rescales", "prepares", "tunes"):
        step.methods[0](network)
        network.settle()
        changed = [s for s, codes in network.codes.items() if codes is not before.codes[s]]
    else:
        changed = _fit_layers(calibration, step, network)
    loss = network.validation_loss() if network.scorer else None
    for site in changed:
        earlier = network.state.methods.get(site, ROUNDING.name if step.kind == "tunes" else None)
        network.state.methods[site] = f"{earlier}+{step.name}" if earlier else step.name
    kept = step.kind == "prepares" or _is_kept(loss, before.loss and allowance * before.loss)
    record = Record(step.name, loss, kept, *saved.seconds)
    if loss is not None:
        progress.say(f"After {step.name}: validation {calibration.task.objective} {loss:.4g}")
    return replace(network.state if kept else before, records=(*records, record))


def _or_rounding(state: ChainState) -> ChainState:
    """Plain rounding, if a step was allowed to raise the loss and none made up for it."""
    plain, *later = state.records
    if _is_kept(state.loss, plain.loss):
        return state
    return ChainState(records=(plain, *(replace(r, kept=r.step == "gradients") for r in later)))


def _or_candidates(
    candidates: Candidates,
    schemes: Mapping[Site, Scheme],
    network_of: Callable[[ChainState, SavedWork], SiteNetwork],
    is_the_step: bool,
    chained: ChainState,
) -> ChainState:
    candidates.build({site: [scheme] for site, scheme in schemes.items()})
    saved, own = SavedWork(None), ChainState()
    for site, scheme in schemes.items():
        own.codes[site] = kept_codes(candidates.codes(site, scheme))
        own.methods[site] = candidates.method_of(site, scheme)
    loss = network_of(own, saved).validation_loss()
    if is_the_step:
        record = Record(candidates.step.name, loss, _is_kept(loss, chained.loss), *saved.seconds)
        return replace(own if record.kept else chained, records=(*chained.records, record))
    if chained.loss is None or loss >= chained.loss:
        return chained
    progress.say(
        f"The search's candidates have a validation loss of {loss:.4g}, against {chained.loss:.4g} "
        "after the full method, so they are written instead."
    )
    record = Record("candidates", loss, True, *saved.seconds)
    return replace(own, records=(*chained.records, record))


def _is_kept(loss: float | None, before: float | None) -> bool:
    return loss is None or before is None or loss <= before


def _fit_layers(calibration: Calibration, step: Step, network: SiteNetwork) -> list[Site]:
    """Run a step on each site, and return the sites whose codes it changed."""
    sites, codes, seen = list(network.formats), network.codes, network.state.seen
    if step == ROUNDING:
        for site in progress.track(sites, "Rounding"):
            codes[site] = kept_codes(rounded(site, network.formats[site].scheme))
        return []
    weights, is_sequential = network.float_weights(), "quantized inputs" in step.needs
    floats = network.float_weights() if is_sequential else None
    earlier = {site: own for site in sites if (own := (network.saved.state or {}).get(site.name))}
    is_changed: dict[Site, bool] = {}

    def decoded(site: Site) -> Tensor:
        return decoded_weight(site, codes[site], network.device).to(network.product_dtype(site))

    def state() -> dict[str, Any]:
        return {site.name: own for site, own in earlier.items()} | {
            site.name: (
                {n: torch.from_numpy(a) for n, a in vars(codes[site]).items()},
                seen[site],
                new,
            )
            for site, new in is_changed.items()
        }

    work = sum(site.layout.size for site in sites)
    with progress.stage(f"Calibrating with {step.name}", len(sites), work) as advance:
        for site, statistics in layers.site_statistics(
            calibration, step, sites, weights, floats, earlier
        ):
            if site in earlier:
                arrays, seen[site], is_changed[site] = earlier[site]
                codes_type = network.formats[site].scheme.codes_type
                codes[site] = codes_type(**{name: array.numpy() for name, array in arrays.items()})
            else:
                is_changed[site] = _fit_layer(calibration, step, network, site, statistics)
            if is_sequential:
                weights.put(site.ops, partial(decoded, site))
            network.saved.offer(state)
            advance(site.layout.size)
    return [site for site, is_new in is_changed.items() if is_new]


def _fit_layer(
    calibration: Calibration,
    step: Step,
    network: SiteNetwork,
    site: Site,
    statistics: Statistics | None,
) -> bool:
    given = network.layer(site, statistics, calibration.needs_profile(step))
    layer = layers.through(step, given)
    network.codes[site], network.state.seen[site] = (
        kept_codes(layer.encoded()),
        layers.seen_by(layer),
    )
    is_new = layer.codes is not None and layer.codes is not given.codes
    return is_new or layer.weight is not given.weight
