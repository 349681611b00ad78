"""Distill the float model into the scales, offsets, tables and norm gains. The codes stay fixed.

Each parameter moves by a relative amount, under Adam with a rate that decays to zero and one sample
per step. The validation loss is checked a few times and the best state is kept. The work stops when
the loss is above its first value. An 8-bit weight has too little error to gain, so it gets no
gradient. Nor does a weight that is stored exactly, or an offset or table entry that holds pruned
zeros.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantlab.fitting.grids import ParameterKind, grid_type
from quantlab.fitting.methods.interface import Network, exact_weights
from quantlab.runtime.store import Store
from quantlab.support import progress
from quantlab.weights.schemes import Scheme

RATES: dict[ParameterKind, float] = {"scale": 7e-4, "offset": 2e-3, "table": 1e-3, "gain": 1e-3}
"""Learning rates at 4 bits. A finer scheme has smaller errors, so each further bit halves them."""

_FEWEST_STEPS = 32
_CHECKS = 3
_WARM_UP_STEPS = 4

_LEAST_SCALE = 0.6
"""As a share of its first value. Above a half, not even the smallest scale rounds to zero."""


class _Tuned:
    """A gain, and the relative `moves` that are learnt for it. A `_Weight` has several arrays."""

    def __init__(
        self, arrays: Mapping[ParameterKind, np.ndarray], reach: float, device: torch.device
    ) -> None:
        self._arrays, self._reach = arrays, reach
        self._free: dict[ParameterKind, Tensor] = {}
        self._first = {k: torch.tensor(v.astype(np.float32)).to(device) for k, v in arrays.items()}
        self.moves = {
            kind: torch.zeros(values.shape, device=device, requires_grad=True)
            for kind, values in arrays.items()
            if values.dtype.kind == "f"
        }

    def _now(self, kind: ParameterKind) -> Tensor:
        first, move = self._first[kind], self.moves.get(kind)
        if move is None:
            return first
        move = move * self._free[kind] if kind in self._free else move
        if kind == "offset":
            return first + move
        move = move * self._reach
        if kind == "table":
            # The spread of the inner entries, which outliers do not stretch.
            ordered, quarter = first.sort(dim=1).values, first.shape[1] // 4
            return first + move * (ordered[:, -quarter - 1] - ordered[:, quarter])[:, None]
        return first * ((1 + move).clamp(min=_LEAST_SCALE) if kind == "scale" else 1 + move)

    def _array(self, kind: ParameterKind) -> np.ndarray:
        """The current values, as the package will hold them."""
        like = self._arrays[kind]
        if kind not in self.moves:
            return like
        limit = float(np.finfo(like.dtype).max)
        return self._now(kind).detach().clamp(-limit, limit).cpu().numpy().astype(like.dtype)

    def value(self) -> Tensor:
        return self._now("gain")

    def stored(self) -> Any:
        return self._array("gain")


class _Weight(_Tuned):
    def __init__(
        self, start: Any, scheme: Scheme, reach: float, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._start, self._grid, self._dtype = start, grid_type(scheme), dtype
        self._codes = torch.from_numpy(start.codes).to(device)
        super().__init__({k: vars(start)[n] for k, n in self._grid.tunable.items()}, reach, device)

    def keep_zeros(self) -> None:
        """Fix the entries and offsets by which a code decodes to zero."""
        for kind, first in self._first.items():
            if kind != "scale":
                self._free[kind] = first != (first.round() if kind == "offset" else 0)

    def value(self) -> Tensor:
        parameters = {kind: self._now(kind) for kind in self._arrays}
        return self._grid.differentiable(self._start, self._codes, parameters, self._dtype)

    def stored(self) -> Any:
        arrays = {name: self._array(kind) for kind, name in self._grid.tunable.items()}
        return replace(self._start, **arrays).kept_finite()


def distill(network: Network) -> None:
    exact = exact_weights(network)
    if exact and len(exact) == len(network.formats):
        return
    tuned: dict[Hashable, _Tuned] = {}
    fixed: dict[Hashable, _Tuned] = {}
    reach = {key: min(2.0, 2.0 ** (4 - form.scheme.bits)) for key, form in network.formats.items()}
    for key, codes in network.codes.items():
        form = network.formats[key]
        weight = _Weight(codes, form.scheme, reach[key], network.device, network.product_dtype(key))
        if form.scheme.bits < 8 and key not in exact:
            if form.pruned(network.weight(key)) is not None:
                weight.keep_zeros()
            tuned[key] = weight
        else:
            fixed[key] = weight
    usual = sum(reach.values()) / max(len(reach), 1)
    for key, gain in network.gains.items():
        tuned[key] = _Tuned({"gain": gain}, usual, network.device)
    if not tuned:
        return
    groups = [
        {"params": moves, "lr": rate * network.settings.rate}
        for kind, rate in RATES.items()
        if (moves := [own.moves[kind] for own in tuned.values() if kind in own.moves])
    ]
    # Gradients can be tiny, so Adam's usual epsilon would stall them.
    optimizer = torch.optim.Adam(groups, betas=(0.8, 0.95), eps=1e-12)
    generator, epochs = torch.Generator().manual_seed(network.seed), _FEWEST_STEPS / network.samples
    order = [
        index
        for _ in range(max(1, round(epochs)))
        for index in torch.randperm(network.samples, generator=generator).tolist()
    ]
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / _WARM_UP_STEPS) * (1 - step / len(order))
    )
    checks = {math.ceil(len(order) * n / _CHECKS) for n in range(1, _CHECKS + 1)}
    moves = [move for own in tuned.values() for move in own.moves.values()]
    done, history, decoded = 0, [network.validation_loss()], Store()
    best_moves: list[Tensor] = []

    def publish() -> tuple[dict[Hashable, Any], dict[Hashable, Any]]:
        for key, own in tuned.items():
            (network.codes if key in network.codes else network.gains)[key] = own.stored()
        return dict(network.codes), dict(network.gains)

    def state() -> tuple[Any, ...]:
        return done, history, best_moves, moves, optimizer.state_dict(), schedule.state_dict()

    def value(key: Hashable) -> Tensor:
        return decoded.get(key, fixed[key].value) if key in fixed else tuned[key].value()

    best: tuple[dict[Hashable, Any], dict[Hashable, Any]] = {}, {}
    if network.saved.state:
        done, history, best_moves, last_moves, *states = network.saved.state
        if best_moves:
            _set(moves, best_moves)
            best = publish()
        _set(moves, last_moves)
        optimizer.load_state_dict(states[0])
        schedule.load_state_dict(states[1])
    for sample in progress.track(order[done:], "Distilling"):
        with torch.enable_grad():
            loss = network.loss(sample, value)
            if loss.requires_grad:
                loss.backward()
        for move in moves:
            if move.grad is not None:
                move.grad.nan_to_num_(0.0, 0.0, 0.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if (done := done + 1) in checks:
            published = publish()
            history.append(network.validation_loss())
            if history[-1] < min(history[1:-1], default=math.inf):
                best, best_moves = published, [move.detach().clone() for move in moves]
            if history[-1] > history[0]:
                break
        network.saved.offer(state)
    network.codes.update(best[0])
    network.gains.update(best[1])


@torch.no_grad()
def _set(moves: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for move, own in zip(moves, values, strict=True):
        move.copy_(own)
