"""Open a language model outside a run: to write text with it, or to hand it to lm-eval."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from quantlab.mil.package import Package
from quantlab.mil.provenance import read_provenance
from quantlab.models.convert import SWIFT, is_hugging_face, open_model
from quantlab.models.convert.forecast import Sizes
from quantlab.models.convert.source import find_source
from quantlab.runs.evaluate import check_backend
from quantlab.runs.memory import checked_needs, sizes_of
from quantlab.runs.recipe.data import Evaluate
from quantlab.runs.recipe.schema import InterfaceConfig, Recipe
from quantlab.runs.reports.tables import Row, size_columns
from quantlab.runtime.coreml import CoreMLModel
from quantlab.runtime.model import Model
from quantlab.support import progress
from quantlab.support.errors import InputError, warn
from quantlab.support.trust import trusting
from quantlab.tasks.language.generation import Answer, answer, first_difference
from quantlab.tasks.language.harness import Harness, as_harness_model, require_harness
from quantlab.tasks.language.model import LanguageModel
from quantlab.tasks.language.text_model import TextModel, Words, check_language_model
from quantlab.tasks.names import Names
from quantlab.tasks.score import is_rebuilt
from quantlab.tasks.tokenizer import own_folder, pinned_source, tokenizer_name
from quantlab.weights.sites.parts import survey_parts

_LENGTH = 1024
"""The window of a Hugging Face model that is converted here, if it has so many positions and no
longer `context` is asked for."""


@dataclass(frozen=True)
class Opening:
    """How to run a model. A `reference` is always run by the executor, in fp32."""

    model: str
    reference: str | None = None
    tokenizer: str | None = None
    function: str | None = None
    precision: str = "fp32"
    device: str = "auto"
    backend: str = "torch"
    compute: str | None = None
    context: int | None = None

    def models(self) -> tuple[TextModel, TextModel | None]:
        check_backend(self.backend, self.compute, self.precision)
        package, other = _package(self.model, max(_LENGTH, self.context or 0)), None
        if self.reference is not None and not is_hugging_face(self.reference):
            other = _package(self.reference, _LENGTH)
        named = self.tokenizer or own_folder(package)
        if not named and self.reference is not None:
            named = pinned_source(other) if other else find_source(self.reference).pinned
        words = Words(tokenizer_name(package, named))
        if self.backend == "coreml":
            model: Model = CoreMLModel(package, self.function, self.compute or "all", self.device)
        else:
            model = Model(
                package, self.function, self.precision, self.device, leading_programs=True
            )
        ours = TextModel(LanguageModel(model, _names(package)), words, self.context)
        if self.reference is None:
            return ours, None
        other = other or _package(self.reference, max(3, ours.length))
        function = self.function if len(other.functions) > 1 else None
        model = Model(other, function, "fp32", self.device, leading_programs=True)
        # The float model that a run started from has the inputs of the run's package.
        is_source = _names(package) and _made(package)["model_hash"] == other.digest
        names = _names(package if is_source else other)
        theirs = TextModel(LanguageModel(model, names), words, self.context)
        if theirs.vocabulary != ours.vocabulary:
            raise InputError(
                f"the reference's vocabulary, of {theirs.vocabulary}, differs from the model's, of "
                f"{ours.vocabulary}; give the float model that the model was made from."
            )
        return ours, theirs


def harness_model(
    path: str | Path,
    tokenizer: str | Path | None = None,
    function: str | None = None,
    precision: str = "fp32",
    device: str = "auto",
    *,
    trust_remote_code: bool = False,
) -> Any:
    """A language model as an `lm_eval.api.model.LM`, for `lm_eval.simple_evaluate`."""
    require_harness()
    named = str(tokenizer) if tokenizer else None
    opening = Opening(str(path), None, named, function, precision, device)
    with trusting(trust_remote_code):
        return as_harness_model(opening.models()[0], Path(path).name)


def evaluate_harness(opening: Opening, harness: Harness) -> tuple[Row, Row | None]:
    """The model's sizes and scores, and the reference's."""
    with _opened(opening) as (ours, theirs):
        if theirs is not None:
            ours.length = theirs.length = min(ours.length, theirs.length)

        def row(text: TextModel, name: str) -> Row:
            model = text.model
            sizes = size_columns(model.package, survey_parts(model.package).weight_count)
            protocol = {"precision": model.precision, "backend": model.backend}
            return sizes | protocol | harness.score(text, Path(name).name)

        return row(ours, opening.model), row(theirs, str(opening.reference)) if theirs else None


def generate(
    opening: Opening, prompt: str, count: int, is_chat: bool, temperature: float, seed: int
) -> dict[str, Any]:
    """The dictionary that `generate --json` prints."""
    with _opened(opening) as (ours, theirs):
        words = ours.words
        text = words.chat([{"role": "user", "content": prompt}]) if is_chat else prompt
        # A chat template writes all the special tokens that it wants.
        tokens = words.encode(text, adds_special=not is_chat)

        def written(model: TextModel, name: str) -> Answer:
            with progress.stage(f"Writing with {Path(name).name}", count, is_minor=True) as advance:
                found = answer(
                    model, tokens, count, temperature=temperature, seed=seed, advance=advance
                )
            if found.stop == "window":
                warn(
                    f"{Path(name).name} stopped after {len(found.token_ids)} token(s), as its "
                    f"window of {model.length} is full; convert it with a longer --length."
                )
            return found

        own = written(ours, opening.model)
        result = asdict(own) | {"prompt_token_ids": tokens}
        if theirs is not None:
            other = written(theirs, str(opening.reference))
            at = first_difference(own, other)
            result |= {"reference": asdict(other), "first_difference": at}
            if at is not None:
                result["common_text"] = words.continuation(tokens, own.token_ids[:at])
        return result


@contextmanager
def _opened(opening: Opening) -> Iterator[tuple[TextModel, TextModel | None]]:
    ours, theirs = opening.models()
    alike = Recipe(model=opening.model, evaluate=Evaluate(data="text"))
    with checked_needs(alike, sizes_of(survey_parts(ours.model.package)), []).applied():
        yield ours, theirs


def _made(package: Package) -> dict[str, Any]:
    return read_provenance(package) or {}


def _names(package: Package) -> Names | None:
    """The `interface` of the recipe that made a package, without which it may not be understood."""
    section = _made(package).get("recipe", {}).get("interface")
    return InterfaceConfig.model_validate(section).names if section else None


def _package(name: str, length: int) -> Package:
    """A Hugging Face model gets a cache and a flexible length, so that no call is padded."""
    if not is_hugging_face(name):
        package = open_model(name)
    else:
        source = find_source(name)
        check_language_model(name, source.kind)
        length = min(length, Sizes(source, SWIFT, False).most_positions or length)
        try:
            package = open_model(name, layout=SWIFT, length=length)
        except InputError:  # If the fault is not the layout's, this raises it again.
            package = open_model(name, length=length)
            warn(f"{name} does not convert with a cache, so it runs in the slower prefill layout.")
    check_language_model(name, package.metadata.get("quantlab.task", "causal-lm"))
    if is_rebuilt(package):
        warn(f"{name} was rebuilt from a dump and has stand-in weights, so its text means nothing.")
    return package
