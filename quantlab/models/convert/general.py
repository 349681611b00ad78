"""Convert the class that a model's configuration names, with its head, and check it."""

import re
import shutil
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.overrides import TorchFunctionMode

from quantlab.models.convert import FIXED_LENGTH, ConversionError
from quantlab.models.convert.check import MAX_ERROR, DiscardedError, check_outputs
from quantlab.models.convert.encoders import Inputs, export_encoder, simplify_norms
from quantlab.models.convert.examples import Examples, make_examples
from quantlab.models.convert.experts import dense_experts, named_weights
from quantlab.models.convert.export import conversion_errors
from quantlab.models.convert.heads import has_trained_pooler
from quantlab.models.convert.kinds import has_head
from quantlab.models.convert.pretrained import Job
from quantlab.models.convert.rewrites import fold_batch_norms
from quantlab.models.convert.source import Source
from quantlab.models.convert.streams import needed_divisor
from quantlab.support.errors import InputError

Call = Callable[..., Mapping[str, Tensor]]
"""Takes the package's inputs by name, and gives its outputs."""

_TRAINING_ONLY = ("masked_spec_embed", "mask_token", "num_batches_tracked")
_NEXT_SENTENCE = r"cls\.seq_relationship"
_BY_PRODUCTS = r".*hidden_states?|logits_per_(text|audio)|(intermediate|init|enc|auxiliary)\w*"
"""What a head's class also returns on its way, or twice."""

_HEADS = {
    "text-classification": "AutoModelForSequenceClassification",
    "text-to-text": "AutoModelForSeq2SeqLM",
}


def convert_general(job: Job, length: int | None) -> None:
    source = job.source
    optional = _TRAINING_ONLY + ("pooler.",) * (not has_head(source.architecture))
    if job.task in _HEADS:
        loader, optional = getattr(transformers, _HEADS[job.task]), ()
    else:
        loader = _named_class(source)
    model = job.load(loader, f"model for the {job.task} task", optional, _NEXT_SENTENCE)
    has_pooler = has_trained_pooler(model, source.folder)
    options = {"use_cache": False} if model.can_generate() or _caches(model) else {}

    def call(**inputs: Tensor) -> dict[str, Tensor]:
        outputs = _floats(model(**inputs, **options, return_dict=True))
        if not has_pooler:
            outputs.pop("pooler_output", None)
        own = {k: v for k, v in outputs.items() if not re.fullmatch(_BY_PRODUCTS, k)}
        return own if own.keys() - {"pooler_output"} else outputs

    convert_call(job, model, call, length)


def convert_call(
    job: Job, model: Any, call: Call, length: int | None, only_text: bool = False
) -> None:
    """Without `length`, the package takes any length if the model converts so."""
    examples = partial(make_examples, model, job.source, length, only_text=only_text)
    first = examples(is_fixed=False)
    job.check_used(model, lambda: call(**_widened(first.cases[-1])))
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # The fused attention would ignore the cap.
    try:
        _convert(job, model, call, first)
    except (ConversionError, DiscardedError):
        if not first.ranges:
            raise
        shutil.rmtree(job.out, ignore_errors=True)
        _convert(job, model, call, examples(is_fixed=True), {FIXED_LENGTH: "true"})


def _convert(
    job: Job, model: Any, call: Call, examples: Examples, notes: Mapping[str, str] | None = None
) -> None:
    cases = examples.cases
    with conversion_errors():
        with needed_divisor(model) as divisor:
            expected = [call(**_widened(case)) for case in cases]
        if job.task == "text-classification" and not examples.ranges:
            _check_padding(job.source, call, cases, expected)
    simplify_norms(model)
    reads_last = _LastRow() if hasattr(model, "classification_head") else nullcontext()
    with dense_experts(model):
        program = export_encoder(_Called(model, call, reads_last), cases[0], examples.ranges)
    with conversion_errors():
        fold_batch_norms(program)
    weights = named_weights(model)
    package = job.write(
        program, expected[0], weights, notes=notes, is_simplified=True, stream_divisor=divisor()
    )
    check_outputs(package, cases, expected, job.source.title)


def _named_class(source: Source) -> Any:
    """A class of the model's own is loaded through the automatic class that lists it."""
    name = source.architecture
    for auto, place in (source.config.get("auto_map") or {}).items():
        if str(place).endswith(f".{name}") and not hasattr(transformers, name):
            return getattr(transformers, auto, transformers.AutoModel)
    if name and not hasattr(transformers, name):
        raise InputError(
            f"{source.name} is a {name}, and transformers {transformers.__version__} has no such "
            "class. Load it yourself, and convert it with quantlab.convert_module."
        )
    return getattr(transformers, name or "AutoModel")


def _caches(model: Any) -> bool:
    return bool(getattr(model.config, "use_cache", False))


def _floats(result: Mapping[str, Any]) -> dict[str, Tensor]:
    """Core ML cannot return one tensor under two names."""
    found: dict[str, Tensor] = {}
    for name, value in result.items():
        is_float = isinstance(value, Tensor) and value.is_floating_point() and value.numel() > 0
        if is_float and not any(value is other for other in found.values()):
            found[name] = value
    return found


def _widened(inputs: Inputs) -> dict[str, Tensor]:
    """Core ML takes int32, where transformers expects int64."""
    return {name: x if x.is_floating_point() else x.long() for name, x in inputs.items()}


def _check_padding(source: Source, call: Call, cases: Any, expected: Any) -> None:
    """A decoder that knows no padding token would classify the padding."""
    errors = []
    for case, padded in zip(cases, expected, strict=True):
        real = int(case["attention_mask"].sum()) if "attention_mask" in case else None
        plain = call(**_widened({name: row[:, :real] for name, row in case.items()}))
        errors.append(plain["logits"] - padded["logits"])
    if torch.cat(errors).norm() > MAX_ERROR * torch.cat([e["logits"] for e in expected]).norm():
        raise InputError(
            f"padding changes the result of {source.title}, so its package cannot have a fixed "
            "length; remove `convert.length` or --length, or set `pad_token_id` in its config.json."
        )


class _Called(torch.nn.Module):
    """torch gives flexible axes only to arguments that the signature names."""

    def __init__(self, model: Any, call: Call, mode: Any) -> None:
        super().__init__()
        self.model, self._call, self._mode = model, call, mode

    def forward(
        self,
        pixel_values: Tensor | None = None,
        input_values: Tensor | None = None,
        input_features: Tensor | None = None,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
    ) -> list[Tensor]:
        inputs = {name: value for name, value in locals().items() if isinstance(value, Tensor)}
        with self._mode:
            return list(self._call(**_widened(inputs)).values())


class _LastRow(TorchFunctionMode):
    """Classifiers such as BART's pick every end token's state by a mask, and then use the last.
    How many there are depends on the input, so this picks the last alone."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and isinstance(args[1], tuple):
            mask = args[1][0]
            if isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.ndim == 2:
                last = (mask[0].int() * torch.arange(mask.shape[1])).amax(0, keepdim=True)
                return args[0][0].index_select(0, last)
        return func(*args, **(kwargs or {}))
