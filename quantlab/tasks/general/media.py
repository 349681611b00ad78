"""Prepare an image or a sound for a package's input, with the processor of its model."""

import numpy as np
from PIL import Image

from quantlab.runtime.features import Shapes
from quantlab.support.errors import InputError
from quantlab.tasks.preprocessors import load_feature_extractor, load_image_processor, pixels_of

_MOST_SECONDS = 30


class Pixels:
    def __init__(self, source: str) -> None:
        self._source, self._processor = source, load_image_processor(source)

    def __call__(self, picture: np.ndarray, shapes: Shapes) -> np.ndarray:
        """If the processor keeps proportions, the image is first stretched to the package's."""
        image = Image.fromarray(picture)
        pixels = pixels_of(self._processor, image)
        if not shapes.allows(pixels.shape) and shapes.default:
            height, width = shapes.default[-2:]
            pixels = pixels_of(self._processor, image.resize((width, height)))
        if not shapes.allows(pixels.shape):
            raise _misfit(self._source, pixels, shapes)
        return pixels


class Features:
    def __init__(self, source: str, name: str) -> None:
        self._source, self._name, self._extractor = source, name, load_feature_extractor(source)
        self.rate = self._extractor.sampling_rate

    def __call__(self, sound: np.ndarray, shapes: Shapes) -> np.ndarray:
        """Time is cut to the most that the package takes, or padded to the least."""
        sound = sound[: _MOST_SECONDS * self.rate]
        sound = np.pad(sound, (0, max(self.rate // 10 - len(sound), 0)))
        features = self._extractor(sound, sampling_rate=self.rate, return_tensors="np")[self._name]
        limits = shapes.ranges or [(size, size) for size in shapes.default or ()]
        if len(limits) == features.ndim and not shapes.allows(features.shape):
            sizes = zip(features.shape, limits, strict=True)
            odd = [not least <= size <= (most or size) for size, (least, most) in sizes]
            if sum(odd) == 1:
                cut = features[tuple(slice(most) for _, most in limits)]
                gaps = [
                    (0, max(least - n, 0)) for n, (least, _) in zip(cut.shape, limits, strict=True)
                ]
                features = np.pad(cut, gaps)
        if not shapes.allows(features.shape):
            raise _misfit(self._source, features, shapes)
        return features


def _misfit(source: str, found: np.ndarray, shapes: Shapes) -> InputError:
    return InputError(
        f"the processor of {source} gives the shape {list(found.shape)}, but the model takes "
        f"{shapes}; set `tokenizer` to the model that the package was converted from."
    )
