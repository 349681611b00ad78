"""Reading a recipe, with errors that give the line, and writing one back."""

import glob
import io
import typing
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML

from quantlab.fitting.chain.steps import OwnMethods, checked_methods
from quantlab.models.convert import PACKAGE_SUFFIXES
from quantlab.runs.recipe.document import Document, Key, fault, parse_key, show, value_at
from quantlab.runs.recipe.schema import Recipe
from quantlab.support.errors import InputError, nearest, unknown
from quantlab.support.files import user_path
from quantlab.support.shipped import shipped
from quantlab.tasks.data.in_memory import InMemory
from quantlab.tasks.data.source import GENERATED, HELD_OUT
from quantlab.weights import plan
from quantlab.weights.schemes import parse_scheme
from quantlab.weights.sites.parts import in_part


@dataclass(frozen=True)
class RecipeFile:
    """A checked recipe whose paths are absolute, and the document that it was read from."""

    recipe: Recipe
    document: Document
    methods: OwnMethods
    has_first_defaults: bool = False

    @property
    def rules(self) -> list[plan.Rule]:
        """The recipe's own, and then one for each site of a plan that was matched to the model."""
        given = self.recipe.quantize.plan
        planned = [
            plan.Rule(
                None if scheme == plan.KEEP else parse_scheme(scheme),
                name=glob.escape(name),
                origin=self.document.origin(("quantize", "plan")),
                keeps=scheme == plan.KEEP,
            )
            for name, scheme in (given.items() if isinstance(given, dict) else ())
        ]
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
            if rule.is_for_weights
        ] + planned

    def check_parts(self, parts: Collection[str]) -> None:
        """Refuse a rule for a part that the model lacks."""
        for index, rule in enumerate(self.recipe.quantize.rules):
            if rule.part is not None and rule.part not in parts:
                message = (
                    unknown("part", rule.part, parts)
                    if len(parts) > 1
                    else "the model is one package, so it has no parts; remove `part`."
                )
                origin = self.document.origin(("quantize", "rules", index, "part"))
                raise fault(origin, str(message))


def load_recipe(
    name: str | Path, overrides: Mapping[str, Any] | None = None, methods: OwnMethods | None = None
) -> RecipeFile:
    """Read a file or a shipped recipe. `overrides` maps dotted keys to values."""
    document = open_recipe(name)
    for key, value in (overrides or {}).items():
        document.override(parse_key(key), value)
    return check(document, methods)


def check(document: Document, methods: OwnMethods | None = None) -> RecipeFile:
    methods = checked_methods(methods or {})
    for key in (("model",), ("tokenizer",), *_keys_within(document, ("model",), dict)):
        _resolve_path(document, key)
    for key in _data_keys(document):
        _resolve_path(document, key, shipped("evals"))
    for key in (*_task_files(document), ("quantize", "plan")):
        _resolve_path(document, key)
    for key in (("pipeline",), ("pipeline", "function")):
        _resolve_function(document, key)
    try:
        recipe = Recipe.model_validate(document.data, context=methods)
    except ValidationError as error:
        raise _explain(error, document) from None  # pydantic's would quote a password.
    for section, data in (("calibration", recipe.calibration), ("evaluate", recipe.evaluate)):
        for key, source in data.sources.items() if data else ():
            try:
                _ = source.kind
            except InputError as error:
                raise fault(document.origin((section, *key, "data")), str(error)) from None
    return RecipeFile(recipe, document, methods)


def dump_recipe(recipe: Recipe) -> str:
    return to_yaml(recipe.model_dump(exclude_none=True))


def to_yaml(data: Mapping[str, Any]) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.width = 4096
    yaml.dump(_with_names(data), text)
    return text.getvalue()


def _with_names(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_names(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_names, value))
    return str(value) if isinstance(value, InMemory) else value


def open_recipe(name: str | Path | Mapping[str, Any]) -> Document:
    if isinstance(name, Mapping):
        return Document(name)
    path, recipes = user_path(name), shipped("recipes")
    if path.suffix.lower() == ".csv":
        raise InputError(f"{path} is a table; to use it as a plan, give it as `quantize.plan`.")
    if path.is_file():
        return Document(path)
    if str(name) in recipes:
        return Document(recipes[str(name)])
    if path.suffix in PACKAGE_SUFFIXES:
        raise InputError(f"{path} is a model; name it in a recipe, or use `quantlab quantize`.")
    if path.is_dir():
        raise InputError(f"{path} is a folder; give a recipe's YAML file.")
    raise InputError(
        f"there is no recipe file {path}; did you mean the shipped recipe "
        f"'{nearest(path.stem, recipes)}'? The shipped ones are: {', '.join(recipes)}."
    )


def _keys_within(document: Document, key: Key, kind: type) -> list[Key]:
    """The keys of the items at `key`, if it holds a `kind`, which is a list or a dict."""
    items = value_at(document.data, key)
    parts = dict(enumerate(items)) if isinstance(items, list) else items
    return [(*key, part) for part in parts] if isinstance(items, kind) else []


def _data_keys(document: Document) -> list[Key]:
    """Where a source may be named. An entry is a section with `data`, or that value alone."""
    entries = _keys_within(document, ("calibration", "mix"), list)
    entries += _keys_within(document, ("evaluate", "sets"), dict)
    return [*entries, *((*key, "data") for key in (("calibration",), ("evaluate",), *entries))]


def _task_files(document: Document) -> list[Key]:
    """Where a task of lm-eval is given as a file."""
    keys: list[Key] = [("evaluate", "harness"), ("evaluate", "harness", "tasks")]
    keys += [item for key in keys for item in _keys_within(document, key, list)]
    return [key for key in keys if str(value_at(document.data, key)).endswith((".yaml", ".yml"))]


def _resolve_path(document: Document, key: Key, names: Collection[str] = ()) -> None:
    """Make a value absolute if it is a path, and not a hub id or one of `names`."""
    parent, value = value_at(document.data, key[:-1]), value_at(document.data, key)
    if not isinstance(value, str) or isinstance(value, InMemory) or not value or value in names:
        return
    base = Path.cwd() if document.is_overridden(key) else document.path.parent
    try:
        given = base / user_path(value)
        path = given.resolve()
        # The hub's cache links each file to one that is named by its hash, and has no suffix.
        if path.is_file() and path.suffix != given.suffix and given.suffix:
            path = given.parent.resolve() / given.name
        exists = path.exists()
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"{document.origin(key)}: {value!r} is not a usable path.") from error
    # A name that is missing here must not be found in the working folder by accident.
    is_path = value.startswith((".", "~")) or path.suffix in (*PACKAGE_SUFFIXES, ".pt2")
    if exists or is_path or (Path(value).exists() and value not in (GENERATED, HELD_OUT)):
        parent[key[-1]] = str(path)


def _resolve_function(document: Document, key: Key) -> None:
    """Make the file of `FILE.py:FUNCTION` absolute, so that no other of that name is ever run."""
    parent, value = value_at(document.data, key[:-1]), value_at(document.data, key)
    file, _, name = value.rpartition(":") if isinstance(value, str) else ("", "", "")
    if file.endswith(".py"):
        base = Path() if document.is_overridden(key) else document.path.parent
        parent[key[-1]] = f"{(base / user_path(file)).absolute()}:{name}"


def _explain(error: ValidationError, document: Document) -> InputError:
    """The first fault, with a misspelt key put before the missing one that it causes."""
    first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    key, fields = _place(first["loc"])
    is_unknown = first["type"] in ("extra_forbidden", "invalid_key")
    if is_unknown and any("@" in str(each["loc"][-1:]) for each in error.errors()):
        # Within braces a comma ends a URL, and the rest of its password is taken for a key.
        key, message = key[:-1], "a URL was taken for a key; write it as storage: 'URL'."
    elif is_unknown and ":" in str(key[-1]):
        message = f"unknown key '{key[-1]}'; put a space after the colon."
    elif is_unknown and key == ("sweep",):
        message = "this needs the recipe of one run, such as a cell's recipe.yaml, not a sweep."
    elif is_unknown and len(key) == 1 and (meant := _in_a_section(str(key[0]))):
        message = f"unknown key '{key[0]}'; did you mean '{meant}', which is a key in a section?"
    elif is_unknown:
        message = str(unknown("key", key[-1], [*fields, "sweep"] if len(key) == 1 else fields))
    elif first["type"] == "missing":
        message = f"the key '{key[-1]}' is required; add it, or give --set {show(key)}=VALUE."
    elif first["type"] == "value_error":
        message = f"{str(first['ctx']['error']).rstrip('.')}."
    elif first["type"] == "model_type":
        example = next(iter(_place((*key, ""))[1]))
        message = f"expected a section of keys, as in {{{example}: ...}}, not {first['input']!r}."
    elif key == ("version",):
        message = f"this quantlab reads recipes of version 1, not {first['input']!r}; upgrade it."
    else:
        message = f"{first['msg'].replace('Input should', 'it should')}, not {first['input']!r}."
    return fault(document.origin(key), message)


def _in_a_section(name: str) -> str | None:
    """The full name of a key that was left out of its section, or written with dots in a file."""
    for outer, field in Recipe.model_fields.items():
        section = _section_in(field.annotation)
        for inner in section.model_fields if section else ():
            if name == inner:
                return f"{outer}.{inner}"
            if name == f"{outer}.{inner}":
                return f"{outer}: {{{inner}: ...}}"
    return None


def _place(location: Key) -> tuple[Key, list[str]]:
    """pydantic's location less its names for a union's members, and the keys allowed there."""
    section: type[BaseModel] | None = Recipe
    key: Key = ()
    fields: list[str] = []
    for part in location:
        if isinstance(part, str) and key != ("evaluate", "sets"):
            if section is None:
                break
            fields = list(section.model_fields)
            field = section.model_fields.get(part)
            section = _section_in(field.annotation) if field else None
        key += (part,)
    return key, fields or list(Recipe.model_fields)


def _section_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_section_in, typing.get_args(annotation))), None)
