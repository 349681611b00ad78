"""What a run does with a language model beyond its windows: lm-eval, and a few texts to read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from quantlab.mil.package import Package
from quantlab.runs.data import RunData, scored_model
from quantlab.runs.recipe.schema import Recipe
from quantlab.runs.reports.tables import Row
from quantlab.support import progress
from quantlab.support.errors import InputError
from quantlab.tasks.language.generation import Answer, answer, first_difference, printable
from quantlab.tasks.language.harness import Harness, load_harness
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

_OF_THE_SEARCH = ("winner", "allocation", "uniform")


@dataclass(frozen=True)
class TextWork:
    recipe: Recipe
    words: Words
    harness: Harness | None

    def harness_columns(self, packages: Mapping[str, Package]) -> dict[str, Metrics]:
        """By variant. Those that are one package are run once, and the search's own not at all."""
        scores: dict[int, Metrics] = {}
        for name, package in packages.items():
            if self.harness and name not in _OF_THE_SEARCH and id(package) not in scores:
                scores[id(package)] = self.harness.score(self.model(package), name)
        return {name: scores[id(own)] for name, own in packages.items() if id(own) in scores}

    def pairs(
        self,
        data: RunData,
        packages: Mapping[str, Package],
        scored: Sequence[Row],
        weights: int,
    ) -> list[Row]:
        """The rows of `generations.csv`. `scored` has one variant's metrics on each set."""
        asked = self.recipe.evaluate.examples if self.recipe.evaluate else 0
        size = max(1, min(_TOKENS, *(row["context"] // 4 for row in scored)))
        share = _SHARE_OF_SCORING * sum(row["tokens"] for row in scored)
        allowed = 0 if is_rebuilt(packages["float"]) else max(share, _ALWAYS_ALLOWED / weights)

        def count(step_positions: int) -> int:
            return min(_PAIRS, int(allowed / (size * step_positions))) if asked is None else asked

        if not count(_STEP_POSITIONS):
            return []
        data.reference.model.release_constants()
        theirs = self.model(packages["float"])
        if not (prompts := _prompts(data, count(max(_STEP_POSITIONS, theirs.fewest_positions)))):
            return []
        return _pairs(self.model(packages["quantized"]), theirs, prompts, size)

    def model(self, package: Package) -> TextModel:
        names = self.recipe.interface.names if self.recipe.interface else None
        return TextModel(scored_model(package, self.recipe), self.words, names)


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
    work = TextWork(recipe, Words(tokenizer_name(package, recipe.tokenizer)), harness)
    if data is None:
        work.model(package)  # No task has found out yet whether it can be fed.
    return work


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
