"""The small random packages that `check_device.py` runs: one for every scheme, layout and kind of
model, and for each way of writing a package that no device has confirmed."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import coremltools as ct
import numpy as np
import torch
import transformers
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import get_new_symbol

from quantlab.fitting.activations.eligible import find_eligible
from quantlab.fitting.activations.placement import place
from quantlab.mil.dtypes import DTYPES
from quantlab.mil.package import Package
from quantlab.mil.pairs import Pair, with_pairs
from quantlab.mil.read import read_package
from quantlab.mil.repair import KINDS as REPAIRS
from quantlab.mil.repair import repair
from quantlab.models.convert import CONVERTERS, LAYOUTS, WHISPERKIT, open_model
from quantlab.support.cache import cache_root
from quantlab.weights.prepare import prepare, with_rotation
from quantlab.weights.schemes import SCHEMES, Codes, Scheme, parse_scheme
from quantlab.weights.sites import Site
from quantlab.weights.write import rounded, write_plan

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
import architectures
import encoder_models
import language_models
import whisper_models

WIDTH, ROWS = 128, 1024
"""Core ML keeps a model with too little work on the CPU, so small weights get many rows."""

LENGTHS = (256, 64, ROWS)
"""The rows of a flexible input, with the default first."""


@dataclass(frozen=True)
class Subject:
    """`source` gives the float model. `shapes` are tried in turn, if its input is flexible.
    With `activations`, every op that can takes its inputs through that pair."""

    name: str
    source: Callable[[], Package]
    scheme: str = "int8"
    os: int = 18
    codes: Callable[[Site, Scheme], Codes] = rounded
    unsigned_codes: bool = False
    shapes: Sequence[tuple[int, ...]] = ()
    activations: Pair | None = None
    rotate: bool = False

    def write(self, folder: Path) -> Package:
        scheme = parse_scheme(self.scheme)
        prepared = prepare(self.source(), [scheme], [], self.os)
        prepared = with_rotation(prepared, [], True) if self.rotate else prepared
        plan, stem = prepared.uniform(scheme), re.sub(r"[ ,]+", "_", self.name)
        out = folder / (stem if len(prepared.package.parts) > 1 else f"{stem}.mlpackage")
        package, paired = prepared.package, None
        if self.activations:
            readers = place(package, find_eligible(package))
            paired = with_pairs(package, readers, _unequal(self.activations, list(readers)))
        return write_plan(
            package, plan, out, self.codes, unsigned_codes=self.unsigned_codes, edited=paired
        )


def subjects() -> Iterator[Subject]:
    for name in (name for kind in SCHEMES for name in (*kind.families, *kind.suggestions(None))):
        scheme = parse_scheme(name)
        yield Subject(name, _layers, name)
        # Before iOS 18, other ops hold the codes.
        if scheme.min_os(DTYPES["fp16"]) < 18:
            yield Subject(f"{name}, iOS 16", _layers, name, os=16)
    yield Subject("int8, iOS 16, unsigned", _layers, os=16, unsigned_codes=True)
    yield Subject("int8, iOS 17", _layers, os=17)
    yield Subject("int8, iOS 26", _layers, os=26)
    for name in ("fp16", "int8", "lut4"):
        yield Subject(f"{name}, fp32 model", partial(_layers, "fp32"), name)
    for name in ("int4", "int4-b32", "uint4-sym", "uint4-sym-b32"):
        yield Subject(f"{name}, negative scales", _layers, name, codes=_half_negated)
    for name in ("int8", "int4-b32", "lut4-g16"):
        yield Subject(f"{name}, stacked experts", _experts, name)
    yield Subject("repaired norm and mask", _repaired)
    shapes = [(1, length, WIDTH) for length in LENGTHS]
    yield Subject("range of shapes", partial(_flexible, True), shapes=shapes)
    yield Subject("enumerated shapes", partial(_flexible, False), shapes=shapes)
    decoder = partial(_converted, "causal-lm", length=language_models.LENGTH)
    for layout in LAYOUTS:
        yield Subject(f"{layout} layout", partial(decoder, layout=layout))
        fused = partial(decoder, layout=layout, fused_attention=True)
        yield Subject(f"{layout} layout, fused attention", fused)
    for layout in ("prefill", "stateful"):
        yield Subject(f"{layout} layout, rotated", partial(decoder, layout=layout), rotate=True)
    for pair in (Pair(1 / 16), Pair(1 / 16, 100)):
        for os in (17, 18):
            yield Subject(f"{pair.scheme} activations, iOS {os}", _block, os=os, activations=pair)
    stateful = partial(decoder, layout="stateful")
    yield Subject("int8 activations, with state", stateful, activations=Pair(1 / 32))
    for kind in sorted((CONVERTERS | SAVERS).keys() - {"causal-lm"}):
        yield Subject(f"{kind} model", partial(_converted, kind))


def _half_negated(site: Site, scheme: Scheme) -> Codes:
    """Every other scale changes its sign, and its codes are mirrored about the zero point."""
    plain = rounded(site, scheme)
    signs = np.resize([1, -1], plain.scale.shape)
    zero = plain.zero_point[..., None]
    steps = plain.codes.reshape(*signs.shape, -1).astype(int) - zero
    codes = np.clip(zero + signs[..., None] * steps, *scheme.code_range)
    codes = codes.reshape(plain.codes.shape).astype(plain.codes.dtype)
    return replace(plain, codes=codes, scale=(signs * plain.scale).astype(plain.scale.dtype))


def _unequal(pair: Pair, variables: list) -> dict:
    """Neighbours differ in scale, so that a misplaced one shows."""
    factors = np.resize([1, 1.25, 0.75], len(variables))
    return {v: replace(pair, scale=f * pair.scale) for v, f in zip(variables, factors, strict=True)}


def _weight(*shape: int, inputs: int = WIDTH) -> np.ndarray:
    """Slices along the first axis differ in size, so that a misplaced scale shows."""
    generator = np.random.default_rng(shape)
    sizes = generator.uniform(0.3, 1.5, (shape[0], *[1] * (len(shape) - 1)))
    return (sizes * generator.standard_normal(shape) / inputs**0.5).astype(np.float32)


def _mlp(x):
    hidden = mb.relu(x=mb.linear(x=x, weight=_weight(2 * WIDTH, WIDTH)))
    return mb.matmul(x=hidden, y=_weight(2 * WIDTH, WIDTH // 2, inputs=2 * WIDTH), name="y")


def _layers(precision: str = "fp16") -> Package:
    """A convolution, a linear layer, a product and an embedding."""

    def body(x, ids):
        kernel = _weight(WIDTH, WIDTH, 1, 3, inputs=3 * WIDTH)
        mixed = mb.conv(x=x, weight=kernel, pad_type="same")
        rows = mb.transpose(x=mb.reshape(x=mixed, shape=(1, WIDTH, ROWS)), perm=(0, 2, 1))
        return _mlp(rows), mb.gather(x=_weight(96, WIDTH, inputs=1), indices=ids, name="embedded")

    ids = mb.TensorSpec((1, 32), ct.converters.mil.mil.types.int32)
    specs = [mb.TensorSpec((1, WIDTH, 32, ROWS // 32)), ids]
    return _built(f"layers-{precision}", body, specs, precision)


def _block() -> Package:
    """Each op that takes quantized activations, and a `mul` between pairs."""

    def body(x):
        window = {"kernel_sizes": (1, 2), "strides": (1, 2), "pad_type": "valid"}
        first = mb.conv(x=x, weight=_weight(WIDTH, WIDTH, 1, 3, inputs=3 * WIDTH), pad_type="same")
        pooled = mb.max_pool(x=mb.relu(x=first), **window)
        gate = mb.sigmoid(x=mb.conv(x=pooled, weight=_weight(WIDTH, WIDTH, 1, 1)))
        mean = mb.avg_pool(x=mb.add(x=mb.mul(x=gate, y=pooled), y=pooled), **window)
        return _mlp(mb.transpose(x=mb.reshape(x=mean, shape=(1, WIDTH, -1)), perm=(0, 2, 1)))

    return _built("block", body, [mb.TensorSpec((1, WIDTH, 32, ROWS // 32))])


def _experts() -> Package:
    def body(x):
        return mb.matmul(x=x, y=_weight(4, WIDTH, 2 * WIDTH), name="y")

    return _built("experts", body, [mb.TensorSpec((4, ROWS // 4, WIDTH))])


def _repaired() -> Package:
    """Attention as a stock conversion leaves it: its squares overflow, and its mask is infinite."""

    def body(x):
        large = mb.mul(x=x, y=300.0)
        mean = mb.reduce_mean(x=mb.pow(x=large, y=2.0), axes=[-1], keep_dims=True)
        normed = mb.mul(x=large, y=mb.rsqrt(x=mb.add(x=mean, y=1e-5)))
        keys = mb.linear(x=normed, weight=_weight(WIDTH, WIDTH, inputs=WIDTH**2))
        mask = np.triu(np.full((ROWS // 4, ROWS // 4), -np.inf, np.float32), 1)
        scores = mb.add(x=mb.matmul(x=normed, y=keys, transpose_y=True), y=mask)
        return _mlp(mb.matmul(x=mb.softmax(x=scores), y=normed))

    package, repairs = repair(_built("overflowing", body, [mb.TensorSpec((1, ROWS // 4, WIDTH))]))
    assert {each.kind for each in repairs} == set(REPAIRS)
    return package


def _flexible(is_range: bool) -> Package:
    shape = (1, ct.RangeDim(1, ROWS, default=LENGTHS[0]), WIDTH)
    if not is_range:
        shape = ct.EnumeratedShapes([(1, length, WIDTH) for length in LENGTHS])
    specs = [mb.TensorSpec((1, get_new_symbol(), WIDTH))]
    return _built(f"flexible-{is_range}", _mlp, specs, inputs=[ct.TensorType("x", shape)])


def _built(name: str, body: Callable, specs: list, precision: str = "fp16", **options) -> Package:
    """coremltools' own conversion, for iOS 16. quantlab raises it as a scheme needs."""
    if not (path := cache_root() / f"{name}.mlpackage").exists():
        ct.convert(
            mb.program(specs, opset_version=ct.target.iOS16)(body),
            minimum_deployment_target=ct.target.iOS16,
            compute_precision=ct.precision.FLOAT16 if precision == "fp16" else ct.precision.FLOAT32,
            skip_model_load=True,
            **options,
        ).save(str(path))
    return read_package(path)


def _save_decoder(folder: Path) -> None:
    """Its heads are 64 wide, as in real models: the Neural Engine may refuse a narrower state."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=language_models.VOCABULARY,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.05,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    language_models.byte_tokenizer().save_pretrained(folder)


def _save_class(name: str, folder: Path) -> None:
    own = architectures.ARCHITECTURES[name]
    architectures.save(folder, name, own.settings | {"hidden_size": WIDTH}, own.processor)


SAVERS = {
    "causal-lm": _save_decoder,
    "whisper": whisper_models.save_whisper,
    "ctc": encoder_models.save_ctc,
    "embedding": encoder_models.save_encoder,
    "image": partial(
        encoder_models.save_vision, **encoder_models.SIZES, image_size=32, patch_size=8
    ),
    "text-classification": partial(_save_class, "DistilBertForSequenceClassification"),
    "text-to-text": partial(_save_class, "T5ForConditionalGeneration"),
    "general": partial(_save_class, "DetrForObjectDetection"),
    "classifier": partial(
        encoder_models.save_vision,
        kind="resnet",
        labels=["cat", "dog", "fox"],
        embedding_size=16,
        hidden_sizes=[32],
        depths=[1],
        layer_type="basic",
    ),
}
"""What saves a tiny Hugging Face model for each of `CONVERTERS`."""


def _converted(kind: str, **options) -> Package:
    if kind == WHISPERKIT:
        return _converted("whisper", layout=kind)
    if not (folder := cache_root() / kind).exists():
        SAVERS[kind](folder)
    task = CONVERTERS[kind].task if kind in CONVERTERS else None
    return open_model(str(folder), task=task, **options)
