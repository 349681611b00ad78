"""Find an image model's input and outputs, and run pictures through it."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps

from quantlab.mil.constexpr import constant_value
from quantlab.runtime.executor import Weights
from quantlab.runtime.features import PIL_MODES
from quantlab.runtime.model import Model
from quantlab.support.errors import InputError
from quantlab.tasks.calls import last_op, needed_inputs, unfit
from quantlab.tasks.data.samples import Sample
from quantlab.tasks.names import Names
from quantlab.tasks.preprocessors import class_names, load_image_processor, pixels_of
from quantlab.tasks.runner import OneCall, Outputs, whole

_EMBEDDINGS = ("embedding", "image_embeds", "pooler_output")


class ImageModel(OneCall):
    """Takes a sample's `image`, and gives `logits` if it has `classes`, else `embedding`.

    `source` names the model whose processor prepares the pixels and whose classes these are.
    """

    def __init__(self, model: Model, source: str | None, names: Names | None = None) -> None:
        super().__init__(model)
        names = names or Names()
        names.check(model)
        inputs, function = needed_inputs(model), model.executors[-1].function
        floats = [n for n, t in model.outputs.items() if t.kind == "tensor" and t.dtype.is_float]
        classify = next((op for op in function.block.ops if op.type == "classify"), None)
        is_image = len(inputs) == 1 and len(model.inputs[inputs[0]].shape or ()) == 4
        if not is_image or not (floats or classify) or model.states:
            raise unfit(model, "image", "one image to float outputs or class labels")
        self._input = model.input_features[inputs[0]]
        if source is None and self._input.color_space is None:
            raise InputError(
                f"{model.package.path.name} takes an array, and does not say how its pixels are "
                "scaled; set `tokenizer` or --tokenizer to the hub id or folder of its model."
            )
        self._source = source
        self._processor = None if source is None else load_image_processor(source)

        usual = [name for name in ("logits", *_EMBEDDINGS) if name in floats]
        self.outputs = [names.logits] if names.logits else usual[:1] or floats
        self.is_softmax = last_op(model, self.outputs[0]) == "softmax" if floats else False
        self.classes: list[str] | None = None
        if classify:
            labels = constant_value(function, classify.argument("classes"))
            assert labels is not None
            self.outputs, self.classes = list(classify.outputs)[1:2], [*map(str, labels.flat)]
            # Core ML calls a classifier's scores probabilities, but many packages put logits there.
            producer = last_op(model, str(classify.argument("probabilities")))
            self.is_softmax = producer in ("softmax", "sigmoid")
        elif len(self.outputs) == 1:
            self.classes = self._unlabelled_classes()

    def calls(self, sample: Sample) -> list[Sample]:
        inputs = {self._input.name: self._pixels(Image.fromarray(sample.load()["image"]))}
        return [Sample(sample.name, sample.digest, inputs.copy)]

    def run(self, sample: Sample, weights: Weights | None = None) -> Outputs:
        outputs = super().run(self.calls(sample)[0], weights)
        rows = [whole(outputs[name]).reshape(1, -1) for name in self.outputs]
        if self.classes is not None:
            smallest = torch.finfo(rows[0].dtype).tiny
            return {"logits": rows[0].clamp(min=smallest).log() if self.is_softmax else rows[0]}
        # At unit length, each of several outputs counts the same in the cosine.
        return {"embedding": torch.cat([F.normalize(row) for row in rows], 1)}

    def _unlabelled_classes(self) -> list[str] | None:
        """The classes of a package that has no labels of its own, if it is a classifier."""
        (output,) = self.outputs
        sizes = [size for size in self.model.outputs[output].shape or () if size != 1]
        if len(sizes) != 1 or sizes[0] is None or output in _EMBEDDINGS:
            return None
        named = class_names(self._source) if self._source else []
        if len(named) == sizes[0]:
            return named
        is_classifier = output == "logits" or self.is_softmax
        return [str(index) for index in range(sizes[0])] if is_classifier else None

    def _pixels(self, image: Image.Image) -> Any:
        shapes, space = self._input.shapes, self._input.color_space
        if space is None:
            pixels = self._processed(image)
            for layout in (pixels, pixels.transpose(0, 2, 3, 1)):
                if shapes.allows(layout.shape):
                    return layout
            raise InputError(
                f"the processor of {self._source} gives the shape {list(pixels.shape)}, but the "
                f"model takes {shapes}; set `tokenizer` to a folder whose "
                "preprocessor_config.json has the model's size."
            )
        # A package with an image input scales the pixels itself.
        if self._processor is not None:
            pixels = self._processed(image, do_rescale=False, do_normalize=False)
            image = Image.fromarray(pixels[0].transpose(1, 2, 0).round().astype(np.uint8).squeeze())
        assert shapes.default is not None
        _, channels, height, width = shapes.default
        if self._processor is None or not shapes.allows((1, channels, image.height, image.width)):
            image = ImageOps.fit(image, (width, height))
        return image.convert(PIL_MODES[space])

    def _processed(self, image: Image.Image, **options: bool) -> np.ndarray:
        assert self._processor is not None
        return pixels_of(self._processor, image, **options)
