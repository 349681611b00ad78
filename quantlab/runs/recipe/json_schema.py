"""The recipe's JSON Schema, for editors. It has each name in the spelling that quantlab writes."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from quantlab.runs.recipe.schema import Recipe

Schema = dict[str, Any]

_SWEEP = (
    "A list of values for each dotted key, as in {quantize.method: [rtn, gptq]}. Every "
    "combination is run."
)
_UNSWEPT = ("storage", "version")
_WITH_ITEMS = (
    *("model", r"quantize\.(rules|plan)", "baselines", r"interface\.\w+", r"\w+\.columns"),
    *(r"calibration\.mix", r"evaluate\.sets"),
)
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum"}
"""pydantic leaves a bound that follows a validator under its own name, which no editor knows."""


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def schema_text() -> str:
    """pydantic's schema, extended to sweeps and empty keys, which are resolved before it runs.

    Nothing is required, as `sweep` or `--set` may give any key.
    """
    root = Recipe.model_json_schema(schema_generator=_Untitled)
    sections = root.pop("$defs")
    for section in (root, *sections.values()):
        section.pop("required", None)
        section["properties"] = {
            name: _field(name, field) for name, field in section["properties"].items()
        }
    swept = {"type": ["array", "null"], "minItems": 1}
    keys = dict(_sweepable(root, sections, "", "#"))
    root["properties"]["sweep"] = {
        "description": _SWEEP,
        "type": ["object", "null"],
        "properties": keys,
        "patternProperties": {rf"^({'|'.join(_WITH_ITEMS)})[.\[]": swept},
        "additionalProperties": False,
    }
    root["title"] = "quantlab recipe"
    schema = {"$schema": _Untitled.schema_dialect, **root, "$defs": sections}
    return json.dumps(schema, indent=1) + "\n"


def _field(name: str, field: Schema) -> Schema:
    """A choice of the key's value, nothing, or a list of its values."""
    notes = {key: field[key] for key in ("description", "default") if field.get(key) is not None}
    if isinstance(notes.get("default"), dict):
        del notes["default"]
    bare = {key: item for key, item in field.items() if key not in ("description", "default")}
    options = [option for option in _options(bare) if option != {"type": "null"}]
    one = {"anyOf": [*options, {"type": "null"}]}
    if name in _UNSWEPT or any(option.get("type") == "array" for option in options):
        return notes | {"anyOf": [one]}
    return notes | {"anyOf": [one, {"type": "array", "items": one, "minItems": 1}]}


def _options(schema: Schema) -> list[Schema]:
    if list(schema) != ["anyOf"]:
        own = {key: item for key, item in schema.items() if key not in _BOUNDS}
        return [own | {name: schema[key] for key, name in _BOUNDS.items() if key in schema}]
    return [member for option in schema["anyOf"] for member in _options(option)]


def _sweepable(
    section: Schema, sections: dict[str, Schema], prefix: str, pointer: str
) -> Iterator[tuple[str, Schema]]:
    """Each dotted key, with the schema of its list of values."""
    for name, field in section["properties"].items():
        if name in _UNSWEPT:
            continue
        items = {"$ref": f"{pointer}/properties/{name}/anyOf/0"}
        inner = [option["$ref"] for option in field["anyOf"][0]["anyOf"] if "$ref" in option]
        kinds = ["array", "null", *(["object"] if inner else [])]
        listed = {"type": kinds, "items": items, "minItems": 1}
        yield prefix + name, {"description": field.get("description", ""), **listed}
        for ref in inner:
            target = sections[ref.rpartition("/")[2]]
            yield from _sweepable(target, sections, f"{prefix}{name}.", ref)
