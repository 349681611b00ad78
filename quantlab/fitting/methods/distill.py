"""Distilling the float model into the scales, offsets, tables and norm gains; the codes stay.

Each parameter moves by a relative amount, under Adam with a rate that decays to zero, a sample a
step. The held-out loss is checked a few times, the best state is kept, and a second rise in a row
ends the work. A weight of 8 bits is too exact to gain, and is left alone to save its gradient.
"""

import math
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantlab.fitting.methods.interface import GridCodes, Network
from quantlab.runtime.accelerators import at_once
from quantlab.support import progress
from quantlab.weights.schemes.affine import AffineCodes
from quantlab.weights.schemes.palette import PaletteCodes

RATES = {"scale": 7e-4, "offset": 2e-3, "table": 1e-3, "gain": 1e-3}
"""At 4 bits. A finer scheme has smaller errors to mend, so each further bit halves them."""

_FEWEST_STEPS = 32
_CHECKS = 3
_WARM_UP_STEPS = 4
_CHUNK = 2**18


def _chunks(*matrices: Tensor) -> Any:
    """Runs of rows that are few enough to stay in the processor's cache."""
    rows = max(1, at_once(_CHUNK, matrices[0].device) // matrices[0][0].numel())
    return zip(*(matrix.split(rows) for matrix in matrices), strict=True)


class _Scaled(torch.autograd.Function):
    """scale * code + shift, for codes of [rows, blocks, width]. Autograd would hold three copies
    of every weight in float32."""

    @staticmethod
    def forward(context: Any, scale: Tensor, shift: Tensor, codes: Tensor, dtype: Any) -> Tensor:
        context.codes, context.is_shifted = codes, bool(shift.requires_grad or shift.any())
        out = torch.empty_like(codes, dtype=dtype)
        for part, values, factor, added in _chunks(codes, out, scale, shift):
            product = part.float().mul_(factor[..., None])
            values.copy_(product.add_(added[..., None]) if context.is_shifted else product)
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Any, ...]:
        parts = _chunks(context.codes, gradient)
        by_scale = torch.cat([part.float().mul_(own.float()).sum(2) for part, own in parts])
        by_shift = gradient.sum(2, dtype=torch.float32) if context.is_shifted else None
        return by_scale, by_shift, None, None


class _LookedUp(torch.autograd.Function):
    """Each row of codes looked up in its own row of `tables`."""

    @staticmethod
    def forward(context: Any, tables: Tensor, codes: Tensor, dtype: Any) -> Tensor:
        context.codes, context.shape = codes, tables.shape
        out = torch.empty_like(codes, dtype=dtype)
        for part, values, entries in _chunks(codes, out, tables.to(dtype)):
            torch.gather(entries, 1, part.long(), out=values)
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Any, ...]:
        sums = gradient.new_zeros(context.shape, dtype=torch.float32)
        for part, own, total in _chunks(context.codes, gradient, sums):
            total.scatter_add_(1, part.long(), own.float())
        return sums, None, None


class _Tuned:
    """A weight or a gain, as its first values and the relative `moves` that are learnt."""

    def __init__(
        self, start: GridCodes | np.ndarray, reach: float, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._start, self._reach, self._dtype = start, reach, dtype
        if isinstance(start, np.ndarray):
            kinds = {"gain": start}
        elif isinstance(start, PaletteCodes):
            kinds = {"table": start.tables}
        else:
            kinds = {"scale": start.scale, "offset": start.zero_point}
        self._first = {
            kind: torch.tensor(v.astype(np.float32)).to(device) for kind, v in kinds.items()
        }
        self.moves = {
            kind: torch.zeros(values.shape, device=device, requires_grad=True)
            for kind, values in kinds.items()
            if values.dtype.kind == "f"
        }
        if not isinstance(start, np.ndarray):
            self._codes = torch.from_numpy(start.codes).to(device)

    def value(self) -> Tensor:
        if isinstance(self._start, np.ndarray):
            return self._now("gain")
        if isinstance(self._start, PaletteCodes):
            tables = self._now("table")
            by_row = tables.repeat_interleave(len(self._codes) // len(tables), dim=0)
            return _LookedUp.apply(by_row, self._codes, self._dtype)
        scale, zero = self._now("scale"), self._now("offset")
        shift = -scale * zero if self._start.zero_point.any() or zero.requires_grad else zero
        return _Scaled.apply(
            scale, shift, self._codes.reshape(*scale.shape, -1), self._dtype
        ).flatten(1)

    def stored(self) -> Any:
        """As the package will hold it."""
        start = self._start
        if isinstance(start, np.ndarray):
            return self._array("gain", start)
        if isinstance(start, PaletteCodes):
            return replace(start, tables=self._array("table", start.tables))
        scale, zero = self._array("scale", start.scale), self._array("offset", start.zero_point)
        return AffineCodes(start.codes, scale, zero).kept_finite()

    def _now(self, kind: str) -> Tensor:
        first, move = self._first[kind], self.moves.get(kind)
        if move is None:
            return first
        move = move if kind == "offset" else move * self._reach
        if kind == "table":
            # The spread of the inner entries, which outliers do not stretch.
            ordered, quarter = first.sort(dim=1).values, first.shape[1] // 4
            return first + move * (ordered[:, -quarter - 1] - ordered[:, quarter])[:, None]
        return first + move if kind == "offset" else first * (1 + move)

    def _array(self, kind: str, like: np.ndarray) -> np.ndarray:
        if kind not in self.moves:
            return like
        limit = float(np.finfo(like.dtype).max)
        return self._now(kind).detach().clamp(-limit, limit).cpu().numpy().astype(like.dtype)


def distill(network: Network) -> None:
    tuned: dict[Hashable, _Tuned] = {}
    fixed: dict[Hashable, Tensor] = {}
    reach = {key: min(2.0, 2.0 ** (4 - form.scheme.bits)) for key, form in network.formats.items()}
    for key, codes in network.codes.items():
        weight = _Tuned(codes, reach[key], network.device, network.product_dtype(key))
        if network.formats[key].scheme.bits < 8:
            tuned[key] = weight
        else:
            fixed[key] = weight.value().detach()
    usual = sum(reach.values()) / max(len(reach), 1)
    for key, gain in network.gains.items():
        tuned[key] = _Tuned(gain, usual, network.device, torch.float32)
    if not tuned:
        return
    groups = [
        {"params": moves, "lr": rate}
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
    history = [network.validation_loss()]
    best: tuple[float, dict[Hashable, Any], dict[Hashable, Any]] = math.inf, {}, {}
    for step, sample in enumerate(progress.track(order, "Distilling"), 1):
        with torch.enable_grad():
            loss = network.loss(sample, lambda k: fixed[k] if k in fixed else tuned[k].value())
            if loss.requires_grad:
                loss.backward()
        for move in (move for own in tuned.values() for move in own.moves.values()):
            if move.grad is not None:
                move.grad.nan_to_num_(0.0, 0.0, 0.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step in checks:
            for key, own in tuned.items():
                (network.codes if key in network.codes else network.gains)[key] = own.stored()
            history.append(network.validation_loss())
            if history[-1] < best[0]:
                best = history[-1], dict(network.codes), dict(network.gains)
            if len(history) > 2 and history[-3] < history[-2] < history[-1]:
                break
    network.codes.update(best[1])
    network.gains.update(best[2])
