"""What a recipe may say."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, model_validator

from quantlab.fitting.chain.steps import label, resolve
from quantlab.fitting.methods import BEST, METHODS
from quantlab.mil.pairs import MIN_OS
from quantlab.mil.versions import OPSET_NAMES, parse_os
from quantlab.models.convert import EVERY_LAYOUT, is_hugging_face
from quantlab.runs.recipe.activations import FLOAT, Activations, ActivationScheme, RuledActivations
from quantlab.runs.recipe.data import Calibration, Data, Evaluate
from quantlab.runs.recipe.fields import (
    Count,
    SchemeName,
    Section,
    Text,
    named,
    not_a_flag,
    one_of,
    shown_as,
)
from quantlab.runs.recipe.pipeline import Pipeline
from quantlab.runs.recipe.search import SearchConfig
from quantlab.runtime.names import COMPUTE_UNITS, DEVICES, PRECISIONS
from quantlab.support.memory import parse_memory
from quantlab.tasks import TASKS
from quantlab.tasks.data.source import GENERATED, HELD_OUT, DataSource
from quantlab.tasks.names import MASK_KINDS, Names
from quantlab.tasks.pipeline.settings import Settings
from quantlab.weights.sites.roles import ROLES


def _check_methods(given: object, info: ValidationInfo) -> str | list[str]:
    """The context holds the user's own methods, whose names are taken as they are written."""
    own = info.context or {}
    listed = [str(name).strip() for name in (given if isinstance(given, list) else [given])]
    names = [name if name in own else name.lower() for name in listed]
    if not names:
        raise ValueError("list at least one method")
    resolve(names, [], own)
    return names if len(names) > 1 else names[0]


def _check_parts(model: object) -> object:
    if isinstance(model, dict):
        if not model or not all(isinstance(path, str) and path for path in model.values()):
            raise ValueError("give each part's path, as in {encoder: PATH, decoder: PATH}")
        if odd := [name for name in model if not re.fullmatch(r"\w[\w.-]*", str(name))]:
            raise ValueError(f"a part's name becomes a file's, so '{odd[0]}' will not do")
    return model


def _checked_memory(text: str) -> str:
    parse_memory(text)
    return text.strip()


_Method: Any = shown_as(enum=[*METHODS, BEST])
Methods = Annotated[str | list[str], BeforeValidator(_check_methods, _Method | list[_Method])]
Os = Annotated[
    str, named(lambda name: f"ios{parse_os(name)}", enum=[f"ios{n}" for n in OPSET_NAMES])
]


class Convert(Section):
    layout: Annotated[str, one_of("layout", EVERY_LAYOUT)] | None = Field(
        default=None,
        description="A language model's layout, prefill by default; or whisperkit for Whisper.",
    )
    length: Annotated[Count, Field(ge=2)] | None = Field(
        default=None,
        description="The input's length: tokens of text (512 by default), or samples of audio.",
    )
    fused_attention: bool | None = Field(
        default=None, description="Keep attention as one op from iOS 18; spelled out by default."
    )


class InterfaceConfig(Section):
    tokens: Text | None = Field(default=None, description="The input that takes token ids.")
    logits: Text | None = Field(default=None, description="The output to score.")
    positions: list[Text] = Field(
        default_factory=list, description="The inputs that take the tokens' positions."
    )
    lengths: list[Text] = Field(
        default_factory=list, description="The inputs that count the tokens from 1."
    )
    masks: dict[Text, Annotated[str, one_of("kind of mask", MASK_KINDS)]] = Field(
        default_factory=dict, description="The kind of each mask, by its input's name."
    )
    caches: dict[Text, Text] = Field(
        default_factory=dict, description="The output that renews each cache input."
    )
    split_logits: list[Text] | None = Field(
        default=None, description="The outputs that hold pieces of the logits, in order."
    )
    rings: dict[Text, Count] | None = Field(
        default=None, description="The inputs that take the position modulo a number of slots."
    )
    windows: dict[Text, Count] | None = Field(
        default=None, description="How many tokens each sliding mask lets a token attend to."
    )
    constants: dict[Text, float] | None = Field(
        default=None, description="The inputs that always take one number."
    )
    parts: list[Text] | None = Field(
        default=None, description="A language model's packages, in the order that they run."
    )

    @property
    def names(self) -> Names:
        return Names(**self.model_dump(exclude_none=True))


class Target(Section):
    os: Os | None = Field(
        default=None, description="The oldest OS to run on; the package's own by default."
    )
    compute: Annotated[str, one_of("compute unit", COMPUTE_UNITS)] | None = Field(
        default=None, description="The compute unit, which picks a search's schemes."
    )

    @property
    def os_number(self) -> int | None:
        return None if self.os is None else parse_os(self.os)


class RuleConfig(Section):
    role: Annotated[str, one_of("role", ROLES)] | None = Field(
        default=None, description="Selects the sites with this role."
    )
    name: Text | None = Field(
        default=None, description="Selects sites by a glob over the whole name."
    )
    part: Text | None = Field(
        default=None, description="Selects the sites of one package of several."
    )
    scheme: SchemeName | None = Field(
        default=None, description="The scheme that the sites are fixed to."
    )
    schemes: Annotated[list[SchemeName], Field(min_length=1)] | None = Field(
        default=None, description="The only schemes that a search may give the sites."
    )
    tie: bool | None = Field(default=None, description="A search gives all the sites one scheme.")
    activations: RuledActivations | None = Field(
        default=None,
        description="float keeps the inputs of the sites' ops, or of ops of this name, in float.",
    )

    @property
    def is_for_weights(self) -> bool:
        return bool(self.scheme or self.schemes or self.tie)

    @model_validator(mode="after")
    def _selects(self) -> Self:
        if self.role is None and self.name is None and self.part is None:
            raise ValueError("a rule needs a `role` or a `name`, or a `part`, to select sites by")
        if not self.is_for_weights and self.activations is None:
            raise ValueError(
                "a rule needs a `scheme` or, for a search, `schemes` or `tie: true`; or "
                "`activations`"
            )
        if self.scheme is not None and (self.schemes or self.tie):
            raise ValueError("`scheme` fixes the sites, so leave out `schemes` and `tie`")
        return self


class Quantize(Section):
    scheme: SchemeName = Field(
        default="int8", description="The scheme of each weight that no rule or search decides."
    )
    method: Methods = Field(
        default="rtn", description="How the codes are chosen. A list is a chain of methods."
    )
    activations: Activations | None = Field(
        default=None, description="Quantize activations too: int8, uint8, or a section."
    )
    negative_scales: bool = Field(
        default=False, description="Whether gptq may give 4-bit symmetric scales a minus sign."
    )
    shrinkage: bool = Field(default=True, description="Whether fisher trusts few samples less.")
    rotate: bool = Field(
        default=False, description="Turn each layer's input by a block Hadamard matrix at run time."
    )
    protect: bool = Field(
        default=True,
        description="Leave fixed tables, routers and weights that would grow in float.",
    )
    unsigned_codes: bool = Field(
        default=False, description="Before iOS 18, store int8 as unsigned codes of equal value."
    )
    plan: Text | dict[Text, Text] | None = Field(
        default=None,
        description="A run's layers.csv, or a scheme for each site by name. It wins over rules.",
    )
    rules: list[RuleConfig] = Field(
        default_factory=list, description="Schemes for some sites. The last rule that matches wins."
    )


class Baseline(Section):
    """A scheme rounded on every weight, or the run's own plan by another method."""

    scheme: SchemeName | None = Field(
        default=None, description="A scheme to round every weight to."
    )
    method: Methods | None = Field(default=None, description="A method for the run's own plan.")
    activations: ActivationScheme | None = Field(
        default=None, description="With `scheme`: activations in minimum and maximum ranges."
    )

    @property
    def name(self) -> str:
        """That of a scheme's row in the results."""
        return f"{self.scheme}+minmax-{self.activations}" if self.activations else str(self.scheme)

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        if (self.scheme is None) == (self.method is None):
            raise ValueError("a baseline is a scheme, such as int8, or a method, as {method: gptq}")
        if self.activations and self.method:
            raise ValueError(
                "a method's baseline has the run's own `activations`; remove them here"
            )
        return self


def _a_name_is_a_scheme(data: Any) -> Any:
    return {"scheme": data} if isinstance(data, str) else data


Baselines = list[Annotated[Baseline, BeforeValidator(_a_name_is_a_scheme, Baseline | SchemeName)]]


class Recipe(Section):
    version: Literal[1] = Field(default=1, description="The recipe format.")
    model: Annotated[Text | dict[str, Text], BeforeValidator(_check_parts)] = Field(
        description="A hub id, a model folder, a .pt2 or a package; or a path for each part."
    )
    function: Text | None = Field(
        default=None,
        description="A package's function, or a pipeline's stage, to calibrate and score.",
    )
    task: Annotated[str, one_of("task", TASKS)] | None = Field(
        default=None, description="How the model is fed and scored; inferred by default."
    )
    pipeline: Pipeline | None = Field(
        default=None, description="Your own function, which calls the model and scores a sample."
    )
    tokenizer: Text | None = Field(
        default=None,
        description="A hub id or a folder, for a package that was converted elsewhere.",
    )
    language: Text | None = Field(default=None, description="What is spoken; English by default.")
    prompt: str | None = Field(
        default=None,
        description="What goes before each text of an embedder, or source of an encoder-decoder.",
    )
    interface: InterfaceConfig | None = Field(
        default=None,
        description="Names a model's inputs and outputs where the graph leaves them unclear.",
    )
    convert: Convert | None = Field(
        default=None, description="How a model that is not a package is converted."
    )
    target: Target = Field(default=Target(), description="Where the package will run.")
    repair: bool | None = Field(
        default=None,
        description="Rewrite norms and masks that overflow fp16. On if there is calibration.",
    )
    calibration: Calibration | None = Field(
        default=None, description="Data for the methods and the search."
    )
    quantize: Quantize = Field(
        default=Quantize(), description="How weights are stored, and by which method."
    )
    search: SearchConfig | None = Field(default=None, description="Choose a scheme for each site.")
    evaluate: Evaluate | None = Field(
        default=None, description="Data to score on. Without it, a run reports sizes only."
    )
    baselines: Baselines = Field(
        default_factory=list, description="More rows for the results: schemes, or {method: NAME}."
    )
    precision: Annotated[str, one_of("precision", PRECISIONS)] = Field(
        default="fp32", description="fp16 scores with the rounding of a device."
    )
    device: Annotated[str, one_of("device", DEVICES)] = Field(
        default="auto", description="Where torch computes."
    )
    memory: Annotated[str, named(_checked_memory, examples=["8GB", "1500MB"])] | None = Field(
        default=None, description="The most memory to use; 60% of the machine's by default."
    )
    backend: Annotated[str, one_of("backend", ("torch", "coreml"))] = Field(
        default="torch", description="What runs the packages to score them; coreml needs macOS."
    )
    trust_remote_code: bool = Field(
        default=False, description="Allow code that comes with the model to run."
    )
    seed: Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(not_a_flag)] = Field(
        default=0, description="Seeds the gradients, distillation and the search."
    )

    @property
    def methods(self) -> list[str | list[str]]:
        """The recipe's own method, then those of its baselines."""
        return [self.quantize.method, *(b.method for b in self.baselines if b.method)]

    @property
    def calibrated_method(self) -> str | None:
        """The first method, if any, that needs `calibration`."""
        free = [name for name, method in METHODS.items() if not method.needs_data]
        return next((label(method) for method in self.methods if method not in free), None)

    @property
    def calibrates(self) -> bool:
        """Whether anything is fitted on `calibration`."""
        return bool(self.search or self.calibrated_method or self.quantize.activations)

    @property
    def converts(self) -> bool:
        """Whether the model, or a part of it, is not a package yet."""
        return is_hugging_face(self.model) or any(p.endswith(".pt2") for p in self.model_paths)

    @property
    def repairs(self) -> bool:
        return self.calibration is not None if self.repair is None else self.repair

    @property
    def sources(self) -> list[DataSource]:
        """All the data that the recipe names, the calibration's first."""
        sections = filter(None, (self.calibration, self.evaluate))
        return [source for data in sections for source in data.sources.values()]

    @property
    def generates(self) -> bool:
        return any(source.data == GENERATED for source in self.sources)

    @property
    def held_out(self) -> Data | None:
        """The set that is scored on samples of the calibration's source."""
        sets = self.evaluate.each.values() if self.evaluate else ()
        return next((own for own in sets if own.data == HELD_OUT), None)

    @property
    def model_paths(self) -> list[str]:
        return [self.model] if isinstance(self.model, str) else list(self.model.values())

    @property
    def settings(self) -> Settings | None:
        """All that the pipeline task needs to know, if there is a `pipeline`."""
        if self.pipeline is None:
            return None
        limit = self.search.limit if self.search else None
        alias = None if isinstance(self.model, str) else next(iter(self.model))
        limited = limit.own_score if limit else None
        return Settings(**dict(self.pipeline), limited=limited, alias=alias, seed=self.seed)

    @model_validator(mode="before")
    @classmethod
    def _pipeline_is_the_task(cls, data: Any) -> Any:
        has_one = isinstance(data, dict) and data.get("pipeline") is not None
        return data | {"task": data.get("task") or "pipeline"} if has_one else data

    @model_validator(mode="after")
    def _suits_its_pipeline(self) -> Self:
        limit = self.search.limit if self.search else None
        if self.pipeline and not self.sources:
            raise ValueError("a `pipeline` needs samples; add `calibration` or `evaluate`")
        if self.pipeline and limit:
            self.pipeline.check_limit(limit)
        elif limit and limit.own_score:
            raise ValueError("the budget limits a score of a `pipeline`, and there is none")
        return self

    @model_validator(mode="after")
    def _can_quantize_activations(self) -> Self:
        own, ruled = self.quantize.activations, {rule.activations for rule in self.quantize.rules}
        if own is None:
            if any(ruled) or any(baseline.activations for baseline in self.baselines):
                raise ValueError(
                    "`activations` in a rule or a baseline needs `quantize.activations` too"
                )
        elif self.quantize.rotate:
            raise ValueError("`quantize.rotate` does not work with `activations`; remove one")
        elif self.calibration is None:
            raise ValueError(
                "`quantize.activations` takes its ranges from data, so it needs `calibration`, "
                "such as {data: wikitext2-valid}"
            )
        elif (self.target.os_number or MIN_OS) < MIN_OS:
            raise ValueError(
                f"quantized activations need iOS {MIN_OS}, but the target is iOS "
                f"{self.target.os_number}; raise `target.os`, or remove `quantize.activations`"
            )
        elif ruled - {None, FLOAT, own.scheme}:
            raise ValueError(
                f"a rule's `activations` must be {FLOAT} or the run's own {own.scheme}"
            )
        return self

    @model_validator(mode="after")
    def _has_calibration_if_needed(self) -> Self:
        if self.calibration is None and self.search is not None:
            raise ValueError("a search needs `calibration`, such as {data: wikitext2-valid}")
        if self.held_out and not (self.calibration and self.calibrates):
            raise ValueError(
                f"`{HELD_OUT}` needs `calibration`, and a method or search that uses it"
            )
        if self.search is None and any(rule.schemes or rule.tie for rule in self.quantize.rules):
            raise ValueError("a rule with `schemes` or `tie` needs a `search`; give it a `scheme`")
        if self.calibration is None and self.calibrated_method:
            raise ValueError(
                f"the method {self.calibrated_method} needs `calibration`, such as "
                "{data: wikitext2-valid}"
            )
        return self
