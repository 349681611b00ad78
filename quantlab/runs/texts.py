"""What a run does with a language model beyond its windows: lm-eval, and a few texts to read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from quantlab.mil.package import Package
from quantlab.runs.data import RunData, load_model
from quantlab.runs.recipe.schema import Recipe
from quantlab.runs.reports.tables import Row
from quantlab.runtime.model import Model
from quantlab.support import progress
from quantlab.support.errors import InputError, warn
from quantlab.tasks.language.causal_lm import CausalLm
from quantlab.tasks.language.generation import Answer, answer, first_difference, printable
from quantlab.tasks.language.harness import Harness, load_harness
from quantlab.tasks.language.model import LanguageModel
from quantlab.tasks.language.text_model import TextModel, Words, check_language_model
from quantlab.tasks.score import is_rebuilt
from quantlab.tasks.task import Metrics
from quantlab.tasks.tokenizer import tokenizer_name

_PAIRS, _TOKENS = 3, 20
"""The usual number of pairs, and the most tokens of a prompt and of an answer."""

_STEP_POSITIONS = 128
"""Writing a token reads every weight, which takes about as long as scoring this many positions."""

_SHARE_OF_SCORING, _ALWAYS_ALLOWED = 0.25, 1.1e12
"""By default the pairs cost a share of the scoring, or this many multiplications for each model."""

_OF_THE_SEARCH = ("winner", "allocation", "uniform", "plain")


@dataclass(frozen=True)
class TextWork:
    """`examples` is the number of pairs that the recipe asks for, if it does."""

    examples: int | None
    read: Callable[[Model], LanguageModel]
    words: Words
    harness: Harness | None

    def harness_columns(self, models: Mapping[str, Model]) -> dict[str, Metrics]:
        """By variant. Those that are one model are run once, and the search's own not at all."""
        scores: dict[Model, Metrics] = {}
        for name, model in models.items():
            if self.harness and name not in _OF_THE_SEARCH and model not in scores:
                scores[model] = self.harness.score(self.text_model(model), name)
                model.release_constants()
        return {name: scores[model] for name, model in models.items() if model in scores}

    def pairs(
        self, data: RunData, models: Mapping[str, Model], scored: Sequence[Row], weights: int
    ) -> list[Row]:
        """The rows of `generations.csv`. `scored` has one variant's metrics on each set."""
        size = max(1, min(_TOKENS, *(row["context"] // 4 for row in scored)))
        share = _SHARE_OF_SCORING * sum(row["tokens"] for row in scored)
        allowed = max(share, _ALWAYS_ALLOWED / max(weights, 1))
        allowed *= not is_rebuilt(models["float"].package)

        def count(step_positions: int) -> int:
            affordable = int(allowed / (size * step_positions))
            return min(_PAIRS, affordable) if self.examples is None else self.examples

        if not count(_STEP_POSITIONS):
            return []
        try:
            theirs = self.text_model(models["float"])
            prompts = _prompts(data, count(max(_STEP_POSITIONS, theirs.fewest_positions)))
            return _pairs(self.text_model(models["quantized"]), theirs, prompts, size)
        except InputError as error:  # The scores are made, and should not be lost for this.
            warn(f"the report has no texts, as writing them failed: {error}")
            return []

    def text_model(self, model: Model) -> TextModel:
        return TextModel(self.read(model), self.words)


def open_text_work(recipe: Recipe, package: Package, data: RunData | None) -> TextWork | None:
    """None unless the recipe evaluates a language model."""
    if (section := recipe.evaluate) is None:
        return None
    kind = data.task.name if data else recipe.task or package.metadata.get("quantlab.task")
    harness = None
    if config := section.harness_config:
        check_language_model(" + ".join(recipe.model_paths), kind or "causal-lm")
        harness = load_harness(config.tasks, config.samples, config.fewshot)
    elif kind != "causal-lm":
        if section.examples:
            raise InputError("`evaluate.examples` applies only to a language model; remove it.")
        return None
    read: Callable[[Model], LanguageModel]
    if data and isinstance(data.task, CausalLm):
        read = data.task.language_model
    else:
        read = partial(LanguageModel, names=recipe.interface.names if recipe.interface else None)
        read(load_model(package, recipe))  # No task has found out yet whether it can be fed.
    words = Words(tokenizer_name(package, recipe.tokenizer))
    return TextWork(section.examples, read, words, harness)


def _prompts(data: RunData, count: int) -> list[tuple[str, str]]:
    """The names and starts of evenly spaced samples. The sets take turns."""
    sets = list(data.evaluations.values())
    shares = [min(len(range(i, count, len(sets))), len(own.samples)) for i, own in enumerate(sets)]
    chosen = (s for own, share in zip(sets, shares, strict=True) for s in own.take(share).samples)
    return [(sample.name, data.task.preview(sample)) for sample in chosen]


def _pairs(
    ours: TextModel, theirs: TextModel, starts: Sequence[tuple[str, str]], size: int
) -> list[Row]:
    words = ours.words
    prompts = [(name, words.encode(text, adds_special=False)[:size]) for name, text in starts]
    prompts = [(name, prompt) for name, prompt in prompts if prompt]
    floats, own = list[Answer](), list[Answer]()
    with progress.stage("Writing texts for the report", 2 * len(prompts), is_minor=True) as advance:
        for model, answers in ((theirs, floats), (ours, own)):
            for _, prompt in prompts:
                answers.append(answer(model, prompt, size))
                advance()
            model.model.release_constants()
    rows = []
    for (name, prompt), first, second in zip(prompts, floats, own, strict=True):
        texts = {"prompt": words.continuation([], prompt), "float": first.text}
        texts["quantized"] = second.text
        cells = {column: printable(text) for column, text in texts.items()}
        rows.append({"sample": name, **cells, "first_difference": first_difference(first, second)})
    return rows
