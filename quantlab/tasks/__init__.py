"""The table of tasks. A task says how one kind of model is fed and scored."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, TypeVar

from quantlab.support.errors import InputError
from quantlab.tasks.metrics import COSINE, KL, SQNR, TOP1, LimitKind, Metric

if TYPE_CHECKING:
    from quantlab.mil.package import Package
    from quantlab.runtime.model import Model
    from quantlab.tasks.data.source import DataSource
    from quantlab.tasks.names import Names
    from quantlab.tasks.task import Task

_T = TypeVar("_T")
_NARROWEST_EMBEDDING = 16
_KL_LIMIT = LimitKind("The most KL from the float model.")
_TEXT_LIMITS = {
    "kl": _KL_LIMIT,
    "perplexity": LimitKind("The most perplexity.", is_paired=False),
    "perplexity_ratio": LimitKind(
        "The most perplexity over the float model's: 1.02 is 2% worse.", above=1
    ),
}
_PERPLEXITY = Metric("Perplexity", ".2f", change="perplexity_ratio", steps="%", scale=100)
_SPEARMAN = Metric("Spearman", ".4f", False, "spearman_change")
_ACCURACY = Metric(
    "Accuracy", ".1%", False, "accuracy_change", "", "points", 100, terminal_style=".3f"
)


@dataclass(frozen=True)
class TaskEntry:
    """What is known about a task without importing it, and therefore without torch.

    `place` is its class, as `module:name`. `reads` lists the kinds of data that it takes, its
    usual kind first. `limits` are the metrics that a search may limit, and `converters` the kinds
    of Hugging Face model that are converted for it. `options` are its class's own keywords.
    """

    place: str
    reads: tuple[str, ...]
    metrics: Mapping[str, Metric]
    limits: Mapping[str, LimitKind] = field(default_factory=dict)
    converters: tuple[str, ...] = ()
    takes_parts: bool = False
    options: tuple[str, ...] = ()

    def load(self) -> type[Task]:
        return resolve_name(self.place)

    def __call__(
        self, model: Model, tokenizer: str | None, names: Names | None = None, **options: Any
    ) -> Task:
        if model.parts and not self.takes_parts:
            raise InputError(
                f"the model has several packages ({', '.join(model.parts)}), which only the speech "
                "and causal-lm tasks run together; give audio or text as the data, a `pipeline` "
                "that calls them, or one package as the model."
            )
        given = {key: value for key, value in options.items() if value is not None}
        for key in given.keys() - self.options:
            owners = (f"the {name} task" for name, entry in TASKS.items() if key in entry.options)
            raise InputError(f"`{key}` applies only to {' and '.join(owners)}; remove it.")
        return self.load()(model, tokenizer, names, **given)


TASKS = {
    "causal-lm": TaskEntry(
        "quantlab.tasks.language.causal_lm:CausalLm",
        reads=("text", "pairs"),
        metrics={
            "perplexity": _PERPLEXITY,
            "kl": KL,
            "top1": TOP1,
        },
        limits=_TEXT_LIMITS,
        converters=("causal-lm",),
        takes_parts=True,
    ),
    "tensors": TaskEntry(
        "quantlab.tasks.tensors.tensors:Tensors",
        reads=("tensors",),
        metrics={"sqnr_db": SQNR, "cosine": COSINE},
    ),
    "speech": TaskEntry(
        "quantlab.tasks.speech.speech:Speech",
        reads=("audio",),
        metrics={
            "wer": Metric("WER", ".2f", change="wer_change", unit="%", steps="points"),
            "wer_change": Metric("", "+.2f"),
            "worse_share": Metric("", ".1%"),
            "unended": Metric("", "d"),
            "cer": Metric("CER", ".2f", unit="%", rank=2),
            "kl": KL,
        },
        limits={
            "kl": _KL_LIMIT,
            "wer": LimitKind(
                "The most word error rate, in percent.", is_paired=False, needs_transcripts=True
            ),
            "wer_change": LimitKind("The most points of WER to lose.", needs_transcripts=True),
        },
        converters=("whisper", "ctc"),
        takes_parts=True,
        options=("language",),
    ),
    "embedding": TaskEntry(
        "quantlab.tasks.embedding.embedding:Embedding",
        reads=("pairs", "text"),
        metrics={
            "spearman": _SPEARMAN,
            "recall": Metric("Neighbour recall", ".1%", False, rank=2, terminal_style=".3f"),
            "cosine": COSINE,
        },
        converters=("embedding",),
        options=("prompt",),
    ),
    "image": TaskEntry(
        "quantlab.tasks.image.image:Image",
        reads=("images",),
        metrics={
            "accuracy": _ACCURACY,
            "kl": KL,
            "top1": TOP1,
            "cosine": COSINE,
        },
        limits={"kl": _KL_LIMIT},
        converters=("image",),
    ),
    "text-classification": TaskEntry(
        "quantlab.tasks.classification.classification:TextClassification",
        reads=("labelled", "text", "pairs"),
        metrics={
            "accuracy": _ACCURACY,
            "mrr": Metric("MRR", ".4f", False, "mrr_change"),
            "spearman": _SPEARMAN,
            "kl": KL,
            "top1": TOP1,
            "squared_error": Metric("Squared error", "#.3g", rank=1, terminal_style=".4f"),
            "rank_agreement": Metric("Rank agreement", ".4f", False, rank=2),
        },
        limits={"kl": _KL_LIMIT},
        converters=("text-classification",),
    ),
    "text-to-text": TaskEntry(
        "quantlab.tasks.seq2seq.seq2seq:TextToText",
        reads=("text", "pairs"),
        metrics={"perplexity": _PERPLEXITY, "kl": KL, "top1": TOP1},
        limits=_TEXT_LIMITS,
        converters=("text-to-text",),
        options=("prompt",),
    ),
    "general": TaskEntry(
        "quantlab.tasks.general.general:General",
        reads=("text", "pairs", "labelled", "images", "audio"),
        metrics={"sqnr_db": SQNR, "cosine": COSINE},
        converters=("general",),
    ),
    "pipeline": TaskEntry(
        "quantlab.tasks.pipeline.pipeline:Pipeline",
        reads=("anything",),
        metrics={"sqnr_db": SQNR, "cosine": COSINE},
        takes_parts=True,
        options=("pipeline",),
    ),
}


class FromTasks(Mapping[str, _T]):
    """One table of every entry, merged on each use so that it includes tasks added later."""

    def __init__(self, table_of: Callable[[TaskEntry], Mapping[str, _T]]) -> None:
        self._table_of = table_of

    def _merged(self) -> dict[str, _T]:
        return {k: v for entry in TASKS.values() for k, v in self._table_of(entry).items()}

    def __getitem__(self, name: str) -> _T:
        return self._merged()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._merged())

    def __len__(self) -> int:
        return len(self._merged())


def infer_task(source: DataSource, package: Package | None = None) -> str:
    """The task that the package was converted for, or else the first that is made for the data."""
    from quantlab.tasks.data.kinds import holds

    kind = holds(source)
    declared = package.metadata.get("quantlab.task", "") if package else ""
    if declared in TASKS and kind in TASKS[declared].reads:
        return declared
    is_text = kind in ("text", "pairs")
    if package and not declared and is_text and _scores_classes(package, kind == "pairs"):
        return "text-classification"
    # Any package can be run on raw tensors.
    if declared not in TASKS or kind == "tensors":
        return next(name for name, entry in TASKS.items() if entry.reads[0] == kind)
    raise InputError(
        f"the model is for the {declared} task, which reads {TASKS[declared].reads[0]}, but "
        f"the data {source.data} holds {kind}; give other data, or set `task` or --task."
    )


def _scores_classes(package: Package, of_pairs: bool) -> bool:
    """Whether it has class labels, or only a few scores where a language model has a vocabulary,
    and an embedder of pairs a vector."""
    function = package.functions[0]
    if any(op.type == "classify" for op in function.block.ops):
        return True
    name, *others = function.block.outputs
    shape = function.types[name].shape or ()
    is_named = name.lower() in ("logits", "score", "scores", "probabilities", "probs")
    tables = (
        function.type_of(op.inputs["x"][0]).shape for op in function.ops if op.type == "gather"
    )
    vocabulary = max((table[0] or 0 for table in tables if table), default=0)
    is_few = len(shape) == 2 and 0 < 4 * (shape[1] or 0) < vocabulary
    is_few = is_few and not (of_pairs and (shape[1] or 0) >= _NARROWEST_EMBEDDING)
    return is_named and is_few and not others and len(package.parts) == 1


def implied_task(source: DataSource) -> str | None:
    """The task to convert a model for, if only one task is made for this data."""
    from quantlab.tasks.data.kinds import holds

    kind = holds(source)
    readers = [name for name, entry in TASKS.items() if kind in entry.reads and name != "general"]
    return readers[0] if len(readers) == 1 else None
