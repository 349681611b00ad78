"""What a recipe may say."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, model_validator

from quantlab.convert import LAYOUTS
from quantlab.data.source import DataSource
from quantlab.fitting.chain import label, resolve
from quantlab.mil.versions import parse_os
from quantlab.recipe.fields import Count, SchemeName, Section, Text, named, not_a_flag, one_of
from quantlab.recipe.search import Search
from quantlab.runtime.executor import PRECISIONS
from quantlab.runtime.tensors import DEVICES
from quantlab.sites.roles import ROLES
from quantlab.tasks import TASKS
from quantlab.tasks.step_interface import Names
from quantlab.tasks.step_masks import MASKS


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


Methods = Annotated[str | list[str], BeforeValidator(_check_methods)]
Column = Text | Annotated[int, Field(ge=0)]


class Convert(Section):
    layout: Annotated[str, one_of("layout", LAYOUTS)] | None = None
    length: Annotated[Count, Field(ge=2)] | None = None


class Interface(Section):
    tokens: Text | None = None
    logits: Text | None = None
    positions: list[Text] = Field(default_factory=list)
    lengths: list[Text] = Field(default_factory=list)
    masks: dict[Text, Annotated[str, one_of("kind of mask", MASKS)]] = Field(default_factory=dict)
    caches: dict[Text, Text] = Field(default_factory=dict)

    @property
    def names(self) -> Names:
        return Names(**self.model_dump())


class Target(Section):
    os: Annotated[str, named(lambda name: f"ios{parse_os(name)}")] | None = None
    compute: Annotated[str, one_of("compute unit", ("ane", "gpu", "cpu"))] | None = None

    @property
    def os_number(self) -> int | None:
        return None if self.os is None else parse_os(self.os)


class Data(Section):
    data: Text
    samples: Count | None = None
    context: Annotated[Count, Field(ge=2)] | None = None
    split: Text | None = None
    config: Text | None = None
    column: Column | None = None
    streaming: bool = False
    rows: Count | None = None
    columns: dict[Text, Column] | None = None

    @property
    def source(self) -> DataSource:
        return DataSource(**self.model_dump(exclude={"samples", "context"}))


class Rule(Section):
    role: Annotated[str, one_of("role", ROLES)] | None = None
    name: Text | None = None
    part: Text | None = None
    scheme: SchemeName | None = None
    schemes: Annotated[list[SchemeName], Field(min_length=1)] | None = None
    tie: bool | None = None

    @model_validator(mode="after")
    def _selects(self) -> Self:
        if self.role is None and self.name is None and self.part is None:
            raise ValueError("a rule needs a `role` or a `name`, or a `part`, to select sites by")
        if self.scheme is None and self.schemes is None and not self.tie:
            raise ValueError("a rule needs a `scheme` or, for a search, `schemes` or `tie: true`")
        if self.scheme is not None and (self.schemes or self.tie):
            raise ValueError("`scheme` fixes the sites, so leave out `schemes` and `tie`")
        return self


class Quantize(Section):
    scheme: SchemeName = "int8"
    method: Methods = "rtn"
    negative_scales: bool = True
    rules: list[Rule] = Field(default_factory=list)


class Baseline(Section):
    """A scheme rounded on every weight, or the run's own plan by another method."""

    scheme: SchemeName | None = None
    method: Methods | None = None

    @model_validator(mode="before")
    @classmethod
    def _a_name_is_a_scheme(cls, data: Any) -> Any:
        return {"scheme": data} if isinstance(data, str) else data

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        if (self.scheme is None) == (self.method is None):
            raise ValueError("a baseline is a scheme, such as int8, or a method, as {method: gptq}")
        return self


class Recipe(Section):
    version: Literal[1] = 1
    model: Annotated[Text | dict[str, Text], BeforeValidator(_check_parts)]
    function: Text | None = None
    task: Annotated[str, one_of("task", TASKS)] | None = None
    tokenizer: Text | None = None
    language: Text | None = None
    interface: Interface | None = None
    convert: Convert | None = None
    target: Target = Target()
    calibration: Data | None = None
    quantize: Quantize = Quantize()
    search: Search | None = None
    evaluate: Data | None = None
    baselines: list[Baseline] = Field(default_factory=list)
    precision: Annotated[str, one_of("precision", PRECISIONS)] = "fp32"
    device: Annotated[str, one_of("device", DEVICES)] = "auto"
    backend: Annotated[str, one_of("backend", ("torch", "coreml"))] = "torch"
    trust_remote_code: bool = False
    seed: Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(not_a_flag)] = 0

    @property
    def calibrated_method(self) -> str | None:
        """The first method, if any, that needs `calibration`."""
        methods = [self.quantize.method, *(b.method for b in self.baselines if b.method)]
        return next((label(method) for method in methods if method != "rtn"), None)

    @property
    def model_paths(self) -> list[str]:
        return [self.model] if isinstance(self.model, str) else list(self.model.values())

    @model_validator(mode="after")
    def _has_calibration_if_needed(self) -> Self:
        if self.calibration is None and self.search is not None:
            raise ValueError("a search needs `calibration`, such as {data: wikitext2-valid}")
        if self.search is None and any(rule.scheme is None for rule in self.quantize.rules):
            raise ValueError("a rule with `schemes` or `tie` needs a `search`; give it a `scheme`")
        if self.calibration is None and self.calibrated_method:
            raise ValueError(
                f"the method {self.calibrated_method} needs `calibration`, such as "
                "{data: wikitext2-valid}"
            )
        return self
