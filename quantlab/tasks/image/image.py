"""Vision encoders and image classifiers: similarity to the float model, and accuracy on labels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from quantlab.runtime.model import Model
from quantlab.support.cache import fingerprint
from quantlab.support.errors import InputError, warn
from quantlab.tasks import vectors
from quantlab.tasks.data.images import Picture, read_images
from quantlab.tasks.data.samples import Dataset, Sample
from quantlab.tasks.data.source import DataSource, Purpose
from quantlab.tasks.distributions import mean_kl
from quantlab.tasks.image.model import ImageModel
from quantlab.tasks.intervals import with_change, with_interval
from quantlab.tasks.labels import folded, mismatch
from quantlab.tasks.metrics import other_reference
from quantlab.tasks.names import Names
from quantlab.tasks.objectives import ClassKl, CosineDistance
from quantlab.tasks.runner import Outputs, Runner, whole
from quantlab.tasks.task import Measures, Metrics, NonFiniteOutputError, Task
from quantlab.tasks.tokenizer import pinned_source


class Image(Task):
    name = "image"

    def __init__(self, model: Model, tokenizer: str | None, names: Names | None = None) -> None:
        super().__init__(model, tokenizer, names)
        self._source = tokenizer or pinned_source(model.package)
        self._own = ImageModel(model, self._source, names)
        self._classes, self._has_labels = self._own.classes, False
        self._class_digest = fingerprint(self._classes)
        self.criterion = CosineDistance() if self._classes is None else ClassKl()

    def runner(self, model: Model) -> Runner:
        runner = ImageModel(model, self._source, self._names_for(model))
        if len(runner.classes or ()) != len(self._classes or ()):
            raise other_reference("the reference does not have the model's classes")
        return runner

    def samples(self, source: DataSource, purpose: Purpose) -> Dataset:
        found = read_images(source, purpose)
        if purpose == "evaluation":
            return found
        return replace(found, samples=[Sample(s.name, s.digest, s.load) for s in found.samples])

    def used(self, sample: Sample) -> object:
        own = self._own
        classes = self._class_digest if isinstance(sample, Picture) else None
        return own.fed(sample), own.outputs, own.is_softmax, self.objective, classes

    def preview(self, sample: Sample) -> str:
        height, width, _ = sample.load()["image"].shape
        labelled = f", labelled {label}" if (label := _label(sample)) else ""
        return f"{sample.name}, {width} x {height} pixels{labelled}"

    def check(self, data: Dataset) -> None:
        self._own.calls(data.samples[0])
        self._has_labels |= any(map(_label, data.samples))
        if self._classes is not None:
            labels = list(dict.fromkeys(filter(None, map(_label, data.samples))))
            if odd := [label for label in labels if not _classes_named(label, self._classes)]:
                raise InputError(
                    f"{mismatch(data.name, odd[0], labels, self._classes)} Name each folder after "
                    "a class or its number, or use one folder to score without labels."
                )

    def measure(self, sample: Sample, outputs: Outputs, reference: Outputs | None) -> Measures:
        label = _label(sample)
        if reference is None and not self._has_labels:
            raise InputError(
                "on images with no labels the image task compares two models; give the float one "
                "as --reference, or sort the images into a folder for each label."
            )
        measures: dict[str, Any] = {} if label is None else {"label": label}
        both = [outputs] if reference is None else [outputs, reference]
        if self._classes is None:
            units = [vectors.directions(whole(o["embedding"]), sample.name) for o in both]
            if reference is not None:
                measures["cosine"] = vectors.mean_cosine(*units)
            if label is not None:
                measures["vectors"] = np.concatenate(units).astype(np.float32)
            return measures
        logits = [whole(o["logits"]).detach() for o in both]
        if not all(values.amax().isfinite() for values in logits):
            raise NonFiniteOutputError(f"the model's logits hold NaN or inf on {sample.name}.")
        chosen = [int(values.argmax()) for values in logits]
        measures["predicted"] = self._classes[chosen[0]]
        if reference is not None:
            measures["top1"] = float(chosen[0] == chosen[1])
            measures["kl"] = max(mean_kl(logits[0], logits[1]).item(), 0.0)
            measures["cosine"] = vectors.mean_cosine(
                *(vectors.directions(values - values.mean(), sample.name) for values in logits)
            )
        if label is not None:
            right = _classes_named(label, self._classes)
            for key, index in zip(("correct", "float_correct"), chosen, strict=False):
                measures[key] = float(index in right)
        return measures

    def summarize(self, measures: Sequence[Measures]) -> Metrics:
        metrics: Metrics = {}
        for key in ("top1", "kl", "cosine"):
            if key in measures[0]:
                metrics |= with_interval(key, [m[key] for m in measures])
        labelled = [m for m in measures if "label" in m]
        if labelled and (correct := self._correct(labelled)):
            metrics |= with_change("accuracy", *correct)
            method = "nearest neighbour" if self._classes is None else "classifier"
            metrics |= {"labelled": len(labelled), "accuracy_by": method}
        return metrics | {"unit": "image"}

    def _correct(self, labelled: Sequence[Measures]) -> list[list[float]]:
        """Whether each image is classed correctly, by the model and then by any reference."""
        if self._classes is not None:
            keys = [key for key in ("correct", "float_correct") if key in labelled[0]]
            return [[m[key] for m in labelled] for key in keys]
        labels = np.array([m["label"] for m in labelled])
        if not 1 < len(set(labels)) < len(labels):
            warn("there is no `accuracy`, which needs several labels and several images of one.")
            return []
        found = map(vectors.nearest_others, np.stack([m["vectors"] for m in labelled], axis=1))
        return [(labels[others] == labels).astype(float).tolist() for others in found]


def _label(sample: Sample) -> str | None:
    return sample.label if isinstance(sample, Picture) else None


def _classes_named(label: str, classes: Sequence[str]) -> list[int]:
    """A label is a class's name, one of the synonyms in it, or its number."""
    wanted, names = folded(label), [folded(name) for name in classes]
    for matches in (
        [i for i, name in enumerate(names) if name == wanted],
        [i for i, name in enumerate(names) if wanted in map(str.strip, name.split(","))],
        [int(label)] if label.isdecimal() and int(label) < len(classes) else [],
    ):
        if matches:
            return matches
    return []
