"""The checks of a decoder that need its weights. Costly verdicts are cached."""

import math
from collections.abc import Callable, Collection

import numpy as np
import torch
from torch import Tensor

from quantlab.mil.pairs import has_pairs, without_pairs
from quantlab.runtime.cache_writes import UnbatchableError
from quantlab.runtime.model import Model
from quantlab.runtime.tensors import to_tensor
from quantlab.support.cache import cached, fingerprint, reading
from quantlab.support.errors import InputError
from quantlab.tasks.decoding.decoder import Decoder
from quantlab.tasks.decoding.feeds import Computed, Given
from quantlab.tasks.decoding.find import find_interface
from quantlab.tasks.decoding.interface import DoubtError, Interface, quoted
from quantlab.tasks.names import Names

_VERSION = 3
"""Part of the cache key: raise it when the same model could get another verdict."""

_TOLERANCE = 1e-3
"""Of the logits' range. Sums taken in another order differ by a hundredth of this or less."""

_FEW_TOKENS = 8

_COSTLY_TOKENS, _COSTLY_WEIGHTS = 128, 2**26
"""A smaller check takes less time than hashing the weights, or too little to matter."""


def checked_interface(
    model: Model, names: Names | None = None, given: Collection[str] = ()
) -> Interface:
    """A package that quantlab converted was compared with its source then, and needs no check."""
    interface = find_interface(model, names, given)
    if "quantlab.task" not in model.package.metadata:
        _check_causal(model, interface, names)
    return interface


def batch_if_alike(decoder: Decoder) -> None:
    """Have it batch a window's calls, if that gives what real calls give."""
    interface = decoder.interface
    count = interface.count_for(interface.length)
    is_whole = count == interface.length and not any(part.takes_one for part in interface.parts)
    if is_whole or decoder.model.runs_whole:
        return
    last = max(interface.kept // count - 1, 0)
    calls = {0, min(1, last), last} | ({min(2, last), last // 2} if count == 1 else set())
    starts = [count * call for call in sorted(calls)]
    try:
        decoder.batch()
        why = _verdict(decoder, 2 * count * len(starts), _why_unlike_real_calls, count, starts)
    except UnbatchableError as error:
        why = str(error)
    if why:
        decoder.step_as(why)


def _check_causal(model: Model, interface: Interface, names: Names | None) -> None:
    """Refuse a model in which a token changes earlier logits, or does not reach later ones."""
    count = interface.count_for(min(_FEW_TOKENS, interface.counts[-1]))
    # The token that is changed ends a call, where there are several.
    total = min(max(2 * count, 4), interface.length) if interface.resumes else count
    if why := _verdict(Decoder(model, interface), 2 * total, _why_not_causal, total):
        inputs = [name for part in interface.parts for name in part.of_kind(Computed)]
        problem = f"{model.package.path.name} cannot be scored as a language model: {why}."
        if not inputs and interface.parts[1:]:
            raise InputError(f"{problem} Check that the folder has all the parts.")
        if not inputs:
            raise InputError(f"{problem} For any other model, use the tensors task.")
        problem += f" The cause may be how {quoted(list(dict.fromkeys(inputs)))} is fed."
        raise DoubtError(problem, {}, names or Names(), interface.parts)


def _verdict(decoder: Decoder, tokens: int, find: Callable[..., str], *options: object) -> str:
    """What `find` says of the model in fp32 and with no pairs, as rounding amplifies last bits."""
    model = decoder.model

    def found() -> str:
        own = decoder
        if model.precision != "fp32" or model.runs_whole or has_pairs(model.package.functions):
            package = without_pairs(model.package)
            exact = Model(package, model.function, "fp32", model.device.type, leading_programs=True)
            own = Decoder(exact, decoder.interface)
        with torch.no_grad():
            return find(own, *options)

    constants = (op for e in decoder.executors for op in e.function.ops if op.is_constant)
    sizes = (math.prod(filter(None, op.outputs[op.output].shape or ())) for op in constants)
    if tokens < _COSTLY_TOKENS or sum(sizes) < _COSTLY_WEIGHTS:
        return found()
    key = fingerprint(_VERSION, model.package.digest, repr(decoder.interface), find.__name__)
    with reading(cached(f"checks/{key}.txt", lambda out: out.write_text(found()))) as entry:
        return entry.read_text()


def _why_unlike_real_calls(decoder: Decoder, count: int, starts: list[int]) -> str:
    """A few calls from all over the window. The slots between them stay empty in both runs."""
    tokens, given = _random_inputs(decoder, count * len(starts))
    arguments = to_tensor(tokens.reshape(-1, count), decoder.model.device), starts, None, given
    try:
        decoder.batch()
        actual = decoder.at_once(*arguments)[:]
    except InputError as error:
        return str(error).rstrip(".")
    is_alike = _is_close(actual, decoder.in_turn(*arguments)[:])
    decoder.release_constants()
    return "" if is_alike else "batching gives other logits than real steps do"


def _why_not_causal(decoder: Decoder, total: int) -> str:
    tokens, given = _random_inputs(decoder, total)
    changed, other = max(total // 2 - decoder.interface.resumes, 0), tokens.copy()
    other[changed] += 1
    first, second = (decoder.logits(own, None, given)[:] for own in (tokens, other))
    decoder.release_constants()
    if not first.isfinite().any():
        return ""  # Scoring reports this.
    if changed and not _is_close(second[:changed], first[:changed]):
        return "it is not causal, as later tokens change what it predicts for earlier ones"
    first_part, *others = decoder.interface.parts
    is_fed = decoder.interface.resumes or others or first_part.of_kind(Computed)
    if is_fed and changed + 1 < total and torch.equal(first[changed + 1 :], second[changed + 1 :]):
        return "a token does not reach the logits of later ones"
    return ""


def _random_inputs(decoder: Decoder, count: int) -> tuple[np.ndarray, dict[str, Tensor]]:
    generator, device = np.random.default_rng(0), decoder.model.device
    given = {
        name: to_tensor(generator.standard_normal(feed.shape, "f"), device)
        for name, feed in decoder.interface.parts[0].feeds.items()
        if isinstance(feed, Given)
    }
    # The last logits may be padding, with no row in the embedding.
    return generator.integers(max(decoder.vocabulary // 2, 1), size=count, dtype=np.int32), given


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    # A model may rule a token out with a huge negative logit, which must not set the scale.
    scale = (expected.amax(1) - expected.median(1).values).nan_to_num(0, 0, 0).max().item()
    return torch.allclose(actual, expected, rtol=1e-5, atol=_TOLERANCE * scale, equal_nan=True)
