"""Convert a vision encoder or image classifier, at the image size of its processor."""

from typing import Any

import torch
import transformers
from torch import Tensor

from quantlab.models.convert.check import check_encoder
from quantlab.models.convert.encoders import export_encoder, finite_masks
from quantlab.models.convert.examples import random_pictures
from quantlab.models.convert.export import conversion_errors
from quantlab.models.convert.heads import has_trained_pooler
from quantlab.models.convert.kinds import is_timm
from quantlab.models.convert.lazy_tensor import tracing_lazily
from quantlab.models.convert.pretrained import Job, lacks_timm
from quantlab.models.convert.rewrites import fold_batch_norms
from quantlab.models.convert.source import Source
from quantlab.models.convert.specialize import specialize
from quantlab.support.errors import InputError
from quantlab.tasks.preprocessors import load_image_processor, pixels_of


def convert_image(job: Job) -> None:
    source = job.source
    if is_timm(source.config) and not transformers.utils.is_timm_available():
        raise lacks_timm(source)
    cases = [{"pixel_values": pixels} for pixels in _examples(source)]
    model = _load(job)
    has_pooler = has_trained_pooler(model, source.folder)

    def outputs(pixels: Tensor) -> dict[str, Tensor]:
        # For a text and image model such as CLIP, use only the image tower.
        result = getattr(model, "get_image_features", model)(pixel_values=pixels)
        if "logits" in result:
            return {"logits": result.logits}
        states = result.last_hidden_state
        pooled = result.get("image_embeds", result.get("pooler_output") if has_pooler else None)
        if pooled is None:
            pooled = states[:, 0] if states.ndim == 3 else states.mean((2, 3))
        return {"embedding": pooled.flatten(1), "last_hidden_state": states}

    job.check_used(model, lambda: outputs(cases[0]["pixel_values"]))
    with conversion_errors():
        expected = [outputs(case["pixel_values"]) for case in cases]
        _fold_batch_norms(model)
        # Position tables are resized to the image, in ways that Core ML has no op for.
        with finite_masks(), tracing_lazily():
            graph = specialize(lambda pixels: list(outputs(pixels).values()), cases[0], model)
    program = export_encoder(graph, cases[0])
    if is_timm(source.config):
        with conversion_errors():
            fold_batch_norms(program)
    package = job.write(program, expected[0], model.named_parameters())
    firsts = [next(iter(found.values())) for found in expected]
    check_encoder(package, cases, firsts, source.name)


def _load(job: Job) -> Any:
    architecture = job.source.architecture
    auto_class: Any = transformers.AutoModel
    is_timm_classifier = is_timm(job.source.config) and job.source.config.get("num_classes")
    if "ForImageClassification" in architecture or (is_timm_classifier and not architecture):
        auto_class = transformers.AutoModelForImageClassification
    elif architecture.endswith("VisionModelWithProjection"):
        auto_class = getattr(transformers, architecture, auto_class)
    return job.load(auto_class, "image model", optional=("pooler.", "mask_token"))


def _examples(source: Source) -> list[Tensor]:
    """Two smooth random pictures, of different proportions, as the processor prepares them."""
    processor, pictures = (
        load_image_processor(source.pinned),
        random_pictures((320, 240), (240, 400)),
    )
    examples = [torch.from_numpy(pixels_of(processor, picture)).float() for picture in pictures]
    if examples[0].shape != examples[1].shape or examples[0].ndim != 4:
        raise InputError(
            f"the processor of {source.name} does not give every image one size. Set `task` or "
            "--task to general, which converts the model for square images."
        )
    return examples


def _fold_batch_norms(model: torch.nn.Module) -> None:
    """The converter would fold them too, but the weights could then not be named."""
    for module in list(model.modules()):
        conv, norm = (getattr(module, name, None) for name in ("convolution", "normalization"))
        if isinstance(conv, torch.nn.Conv2d) and type(norm) is torch.nn.BatchNorm2d:
            module.convolution = torch.nn.utils.fuse_conv_bn_eval(conv, norm)
            module.normalization = torch.nn.Identity()
