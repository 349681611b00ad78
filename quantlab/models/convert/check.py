"""Compare a converted package with its source model."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from quantlab.mil.package import Package
from quantlab.models.convert.forecast import CHECK_ROOM
from quantlab.runtime.half import HalfPrecisionError
from quantlab.runtime.model import Model
from quantlab.runtime.store import bounded
from quantlab.support.errors import InputError, warn
from quantlab.support.quiet import silenced

MAX_KL = 1e-3
"""In nats per token. Rounding weights to fp16 causes a hundredth of this or less."""

MAX_ERROR = 0.02
"""Relative to an output's norm. Rounding weights to fp16 usually causes under a tenth of this."""


@bounded(CHECK_ROOM)
def check_logits(logits: Callable[[str], Tensor], expected: Tensor, name: str) -> None:
    """`logits` runs the conversion in the precision that it is given."""
    with silenced(), torch.inference_mode():
        kl = _divergence(expected.flatten(0, -2), logits("fp32").flatten(0, -2))
    if not kl <= MAX_KL:
        raise discarded(name, f"differs from its source (KL {kl:.3g}, above {MAX_KL})")
    _try_fp16(lambda: logits("fp16"))


def _divergence(expected: Tensor, actual: Tensor) -> float:
    """Row by row, since whole copies of the logits may be larger than any weight."""
    rows = ((p.log_softmax(0), q.log_softmax(0)) for p, q in zip(expected, actual, strict=True))
    return sum((p.exp() * (p - q)).sum().item() for p, q in rows) / len(expected)


@bounded(CHECK_ROOM)
def check_encoder(
    package: Package, cases: Sequence[Mapping[str, Tensor]], outputs: Sequence[Tensor], name: str
) -> None:
    """Compare the package's first output for each case with the source's, in `outputs`."""
    model, remedy = Model(package, device="cpu"), "Try a fixed `convert.length`, or convert"
    for inputs, expected in zip(cases, outputs, strict=True):
        try:
            actual = torch.from_numpy(next(iter(model.predict(inputs).values())))
        except InputError as error:
            raise discarded(name, "does not run", remedy) from error
        is_alike = actual.shape == expected.shape
        if not (is_alike and (actual - expected).norm() <= MAX_ERROR * expected.norm()):
            raise discarded(name, "differs from its source", remedy)
    _try_fp16(lambda: Model(package, precision="fp16", device="cpu").predict(cases[0]))


@bounded(CHECK_ROOM)
def check_outputs(
    package: Package,
    cases: Sequence[Mapping[str, Tensor]],
    outputs: Sequence[Mapping[str, Tensor]],
    name: str,
) -> None:
    """Compare every output over all cases together, as a single score may be near zero."""
    model = Model(package, device="cpu")
    try:
        results = [list(model.predict(_taken(model, case)).values()) for case in cases]
    except InputError as error:
        raise discarded(name, "does not run") from error
    for index, key in enumerate(outputs[0]):
        ours, theirs = [torch.from_numpy(r[index]) for r in results], [o[key] for o in outputs]
        if [a.shape for a in ours] != [b.shape for b in theirs] or not _is_near(ours, theirs):
            raise discarded(name, f"differs from its source in the output '{key}'")
    _try_fp16(
        lambda: Model(package, precision="fp16", device="cpu").predict(_taken(model, cases[1]))
    )


def _taken(model: Model, case: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: case[name] for name in model.inputs}


def _is_near(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    """A value beyond fp16's range, such as a mask's, need only be huge and of the same sign."""
    actual, expected = (torch.cat([t.flatten() for t in side]).double() for side in (ours, theirs))
    is_huge = expected.abs() > torch.finfo(torch.float16).max
    error = (actual - expected)[~is_huge].norm()
    is_masked = (actual * expected.sign())[is_huge] > 1e3
    return bool(error <= MAX_ERROR * expected[~is_huge].norm() and is_masked.all())


class DiscardedError(InputError):
    """A package was written, but failed its check."""


def discarded(name: str, fault: str, remedy: str = "Convert") -> InputError:
    return DiscardedError(
        f"the conversion of {name} {fault}, so it was discarded. {remedy} the model yourself, "
        "and give quantlab the package."
    )


def _try_fp16(run: Callable[[], object]) -> None:
    try:
        with torch.inference_mode():
            run()
    except HalfPrecisionError as error:
        warn(str(error))
