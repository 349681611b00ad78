"""Reading a recipe, with errors that give the line, and writing one back."""

import io
import typing
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML

from quantlab import plan
from quantlab.convert import PACKAGE_SUFFIXES
from quantlab.errors import InputError, nearest, unknown
from quantlab.files import user_path
from quantlab.fitting.chain import OwnMethods, checked_methods
from quantlab.recipe.document import Document, Key
from quantlab.recipe.schema import Recipe
from quantlab.schemes import parse_scheme
from quantlab.shipped import shipped
from quantlab.sites.parts import in_part

_PATH_KEYS: tuple[Key, ...] = (
    ("model",),
    ("tokenizer",),
    ("calibration", "data"),
    ("evaluate", "data"),
)


@dataclass(frozen=True)
class Loaded:
    """A checked recipe whose paths are absolute, and the document that it was read from."""

    recipe: Recipe
    document: Document
    methods: OwnMethods

    @property
    def rules(self) -> list[plan.Rule]:
        return [
            plan.Rule(
                parse_scheme(rule.scheme) if rule.scheme else None,
                rule.role,
                rule.name if rule.part is None else in_part(rule.part, rule.name or "*"),
                self.document.origin(("quantize", "rules", index)),
                tuple(map(parse_scheme, dict.fromkeys(rule.schemes or ()))),
                bool(rule.tie),
            )
            for index, rule in enumerate(self.recipe.quantize.rules)
        ]

    def check_parts(self, parts: Collection[str]) -> None:
        """Refuse a rule for a part that the model lacks."""
        for index, rule in enumerate(self.recipe.quantize.rules):
            if rule.part is not None and rule.part not in parts:
                fault = (
                    unknown("part", rule.part, parts)
                    if len(parts) > 1
                    else "the model is one package, so it has no parts; remove `part`."
                )
                origin = self.document.origin(("quantize", "rules", index, "part"))
                raise InputError(f"{origin}: {fault}")


def load_recipe(
    name: str | Path, overrides: Mapping[str, Any] | None = None, methods: OwnMethods | None = None
) -> Loaded:
    """Read a file or a shipped recipe. `overrides` maps dotted keys to values."""
    document, methods = Document(_find(name)), checked_methods(methods or {})
    for key, value in (overrides or {}).items():
        document.override(key, value)
    model = document.data.get("model")
    parts = [("model", part) for part in model] if isinstance(model, dict) else []
    for path_key in (*_PATH_KEYS, *parts):
        _resolve_path(document, path_key)
    try:
        recipe = Recipe.model_validate(document.data, context=methods)
    except ValidationError as error:
        raise _explain(error, document) from error
    for section, data in (("calibration", recipe.calibration), ("evaluate", recipe.evaluate)):
        try:
            _ = data and data.source.kind
        except InputError as error:
            raise InputError(f"{document.origin((section, 'data'))}: {error}") from error
    return Loaded(recipe, document, methods)


def dump_recipe(recipe: Recipe) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.width = 4096
    yaml.dump(recipe.model_dump(exclude_none=True), text)
    return text.getvalue()


def _find(name: str | Path) -> Path:
    path, recipes = user_path(name), shipped("recipes")
    if path.is_file():
        return path
    if str(name) in recipes:
        return recipes[str(name)]
    if path.is_dir():
        raise InputError(f"{path} is a folder; give a recipe's YAML file.")
    raise InputError(
        f"there is no recipe file {path}; did you mean the shipped recipe "
        f"'{nearest(path.stem, recipes)}'? The shipped ones are: {', '.join(recipes)}."
    )


def _resolve_path(document: Document, key: Key) -> None:
    """Make a value absolute if it is a path, and not a hub id or a named set."""
    parent = document.data if len(key) == 1 else document.data.get(key[0])
    value = parent.get(key[-1]) if isinstance(parent, dict) else None
    if not isinstance(parent, dict) or not isinstance(value, str) or not value:
        return
    if key[0] != "model" and key[-1] == "data" and value in shipped("evals"):
        return
    base = Path.cwd() if document.is_overridden(key) else document.path.parent
    try:
        path = (base / user_path(value)).resolve()
        exists = path.exists()
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"{document.origin(key)}: {value!r} is not a usable path.") from error
    # A name that is missing here must not be found in the working folder by accident.
    is_path = value.startswith((".", "~")) or path.suffix in (*PACKAGE_SUFFIXES, ".pt2")
    if exists or is_path or Path(value).exists():
        parent[key[-1]] = str(path)


def _explain(error: ValidationError, document: Document) -> InputError:
    """The first fault, with a misspelt key put before the missing one that it causes."""
    fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    key, fields = _place(fault["loc"])
    if fault["type"] in ("extra_forbidden", "invalid_key"):
        message = str(unknown("key", key[-1], fields))
    elif fault["type"] == "missing":
        message = f"the key '{key[-1]}' is required."
    elif fault["type"] == "value_error":
        message = f"{str(fault['ctx']['error']).rstrip('.')}."
    elif fault["type"] == "model_type":
        example = next(iter(_place((*key, ""))[1]))
        message = f"expected a section of keys, as in {{{example}: ...}}, not {fault['input']!r}."
    elif key == ("version",):
        message = f"this quantlab reads recipes of version 1, not {fault['input']!r}; upgrade it."
    else:
        message = f"{fault['msg'].replace('Input should', 'it should')}, not {fault['input']!r}."
    return InputError(f"{document.origin(key)}: {message}")


def _place(location: Key) -> tuple[Key, list[str]]:
    """pydantic's location less its names for a union's members, and the keys allowed there."""
    section: type[BaseModel] | None = Recipe
    key: Key = ()
    fields: list[str] = []
    for part in location:
        if isinstance(part, str):
            if section is None:
                break
            fields = list(section.model_fields)
            field = section.model_fields.get(part)
            section = _section_in(field.annotation) if field else None
        key += (part,)
    return key, fields or list(Recipe.model_fields)


def _section_in(annotation: Any) -> type[BaseModel] | None:
    options = (annotation, *typing.get_args(annotation))
    return next((o for o in options if isinstance(o, type) and issubclass(o, BaseModel)), None)
