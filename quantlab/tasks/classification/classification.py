"""Text classifiers and rerankers: accuracy on labels, and closeness to the float model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from quantlab.runtime.model import Model
from quantlab.support.errors import InputError, warn
from quantlab.tasks.classification.head import find_head
from quantlab.tasks.classification.labels import check_order, class_numbers, has_several, relevances
from quantlab.tasks.classification.ranking import ScoreError, ranking_metrics
from quantlab.tasks.data.examples import LABELLED, Examples, read_examples
from quantlab.tasks.data.samples import Dataset, Sample
from quantlab.tasks.data.source import DataSource, Purpose
from quantlab.tasks.intervals import with_change, with_interval
from quantlab.tasks.metrics import other_reference
from quantlab.tasks.names import Names
from quantlab.tasks.objectives import ClassKl
from quantlab.tasks.preprocessors import class_names, load_settings
from quantlab.tasks.runner import Outputs, whole
from quantlab.tasks.task import Measures, Metrics, NonFiniteOutputError
from quantlab.tasks.texts import (
    EachRow,
    Encoder,
    RowsTask,
    TextSample,
    rows_of,
    text_sample,
    text_samples,
)
from quantlab.tasks.tokenizer import tokenizer_name


class _EachClassKl(ClassKl):
    """For a model whose classes do not exclude each other: each is a choice of yes or no."""

    def select(self, outputs: Outputs) -> torch.Tensor:
        logits = whole(outputs["logits"]).flatten()
        return torch.stack([logits, torch.zeros_like(logits)], 1)


class TextClassification(RowsTask):
    name = "text-classification"

    def __init__(self, model: Model, tokenizer: str | None, names: Names | None = None) -> None:
        super().__init__(model, tokenizer, names)
        self._head, source = find_head(model, names), tokenizer_name(model.package, tokenizer)
        self._encoder = Encoder(source, self._head.inputs)
        count, named = self._head.count, self._head.classes or class_names(source)
        if named and len(named) != count:
            raise InputError(
                f"{source} has {len(named)} classes, but {model.package.path.name} has {count}; "
                "set `tokenizer` or --tokenizer to the model that it was converted from."
            )
        self._classes = named or [f"LABEL_{index}" for index in range(count)]
        settings = load_settings(source)
        # A decoder finds the end of its text by this token, which its tokenizer may not know.
        if isinstance(padding := settings.get("pad_token_id"), int) and padding >= 0:
            self._encoder.padding_token = padding
        problem, is_squashed = settings.get("problem_type"), self._head.squashing == "sigmoid"
        self._ranks, self._regresses = count == 1, problem == "regression" and not is_squashed
        # A regression was trained to give the label itself, and not its logit.
        self._threshold = 0.5 * self._regresses
        if self._ranks or self._regresses:
            self.criterion = ScoreError()
        elif is_squashed or problem == "multi_label_classification":
            self.criterion = _EachClassKl()
        else:
            self.criterion = ClassKl()
        if self._head.inputs.shows_padding:
            warn("the model has a fixed length and no mask, so padding may change its classes.")
        self._own = self.runner(model)

    def runner(self, model: Model) -> EachRow:
        head = find_head(model, self._names_for(model))
        if head.count != self._head.count:
            raise other_reference("the reference does not have the model's classes")
        return EachRow(
            model,
            lambda sample: [self._encoder.call(head.inputs, sample, r) for r in rows_of(sample)],
            lambda _, results: {"logits": torch.cat([head.logits(own) for _, own in results])},
        )

    def samples(self, source: DataSource, purpose: Purpose) -> Dataset:
        found = read_examples(source, purpose, LABELLED)
        texts = [row.texts for row in found.rows]
        if purpose == "calibration":
            return Dataset(found.name, text_samples(texts, purpose), found.column)
        rows = enumerate(zip(texts, self._labels(found), strict=True), 1)
        samples = [text_sample(f"row {i}", [own], label) for i, (own, label) in rows]
        return Dataset(found.name, samples, found.column)

    def used(self, sample: Sample) -> object:
        scoring = self._head.output, self._head.squashing, type(self.criterion).__name__
        return super().used(sample), *scoring, self._threshold

    def check(self, data: Dataset) -> None:
        self._encoder.check(data.name, rows_of(*data.samples))

    def preview(self, sample: Sample) -> str:
        label, text = self._label(sample), self._encoder.shown(rows_of(sample)[0])
        return text if label is None else f"{text}, labelled {label}"

    def measure(self, sample: Sample, outputs: Outputs, reference: Outputs | None) -> Measures:
        assert isinstance(sample, TextSample)
        if reference is None and sample.label is None:
            raise InputError(
                f"{sample.name} has no label, and without labels the text-classification task "
                "compares two models; give the float one as --reference, or set `columns.label`."
            )
        both = [whole(o["logits"]).detach() for o in (outputs, reference) if o is not None]
        if not all(logits.isfinite().all() for logits in both):
            raise NonFiniteOutputError(f"the model's logits hold NaN or inf on {sample.name}.")
        measures: dict[str, Any] = {
            "text": " | ".join(sample.rows[0]),
            "truncated": sum(map(self._encoder.is_cut, sample.rows)),
        }
        if reference is not None:
            measures |= super().measure(sample, outputs, reference)
        if sample.label is not None:
            measures["label"] = self._label(sample)
        if self._ranks:
            scores = np.stack([logits[:, 0].cpu().numpy() for logits in both], 1)
            measures |= {"predicted": float(scores[0, 0]), "scores": scores}
            return measures | {"query": sample.rows[0][:-1]}
        if self._regresses:
            return measures
        chosen = [logits.argmax(1) for logits in both]
        measures["predicted"] = self._classes[int(chosen[0][0])]
        if reference is not None:
            measures["top1"] = (chosen[0] == chosen[1]).double().mean().item()
        if sample.label is not None:
            for key, index in zip(("correct", "float_correct"), chosen, strict=False):
                measures[key] = float(index.item() == sample.label)
        return measures

    def summarize(self, measures: Sequence[Measures]) -> Metrics:
        metrics, labelled = dict[str, Any](), [m for m in measures if "label" in m]
        if self._ranks:
            metrics |= ranking_metrics(measures, self._threshold)
        elif labelled:
            check_order(*([m[key] for m in labelled] for key in ("label", "predicted")))
            keys = [key for key in ("correct", "float_correct") if key in labelled[0]]
            metrics |= with_change("accuracy", *([m[key] for m in labelled] for key in keys))
        if self.objective in measures[0]:
            metrics |= self.criterion.summarize(measures)
        if "top1" in measures[0]:
            metrics |= with_interval("top1", [m["top1"] for m in measures])
        metrics |= {"labelled": len(labelled)} if labelled else {}
        cut = sum(m["truncated"] for m in measures)
        return metrics | {"unit": "text", "context": self._encoder.length, "truncated": cut}

    def _labels(self, found: Examples) -> Sequence[float | None]:
        is_many_valued = self._regresses and not self._ranks
        if all(row.label is None for row in found.rows):
            if found.column and not is_many_valued:
                warn(
                    f"{found.name} has no labels, so there is no accuracy; `columns.label` names "
                    "them."
                )
        elif is_many_valued or (isinstance(self.criterion, _EachClassKl) and has_several(found)):
            warn(
                f"the model gives several answers for each text, so the labels of {found.name} are "
                "not read, and there is no accuracy; a `pipeline` can score them."
            )
        else:
            return relevances(found) if self._ranks else class_numbers(found, self._classes)
        return [None] * len(found.rows)

    def _label(self, sample: Sample) -> str | float | None:
        label = sample.label if isinstance(sample, TextSample) else None
        return label if label is None or self._ranks else self._classes[int(label)]
