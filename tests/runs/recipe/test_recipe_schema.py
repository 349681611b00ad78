"""The JSON Schema of recipes, judged by the `jsonschema` library."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from ruamel.yaml import YAML

from quantlab.support.errors import InputError
from quantlab.support.shipped import shipped
from quantlab.weights.schemes import parse_scheme

TEXT = (Path(__file__).parents[3] / "recipe.schema.json").read_text()
SCHEMA = json.loads(TEXT)


def faults(text):
    recipe = YAML(typ="safe").load(text)
    return [error.json_path for error in Draft202012Validator(SCHEMA).iter_errors(recipe)]


@pytest.mark.slow
def test_the_committed_schema_is_current(cli):
    Draft202012Validator.check_schema(SCHEMA)
    assert cli("schema") == (0, TEXT, ""), "renew it: quantlab schema > recipe.schema.json"


def test_every_key_is_described():
    for section in (SCHEMA, SCHEMA["properties"]["sweep"], *SCHEMA["$defs"].values()):
        assert [
            key for key, its in section["properties"].items() if not its.get("description")
        ] == []


@pytest.mark.parametrize("name", shipped("recipes"))
def test_shipped_recipes_pass(name):
    assert faults(shipped("recipes")[name].read_text()) == []


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        ("calibration: {data: a.txt}", "calibration", "calibraton"),
        ("calibration: {data: a.txt, samples: 8}", "8", "0"),
        ("convert: {length: 2}", "2", "1"),
        ("model: {encoder: a.mlpackage}", "a.mlpackage", "3"),
        ("target: {os: ios18, compute: ane}", "ane", "npu"),
        ("target: {os: ios18}\nevaluate:", "18", "19"),
        ("quantize: {scheme: int4-b32}", "-b", "-g"),
        ("quantize: {method: [fisher, gptq]}", "gptq", "gtpq"),
        ("quantize: {rules: [{role: mlp, scheme: lut4-g16}]}", "role", "rol"),
        ("baselines: [int8, {method: gptq}]", "int8", "int7"),
        ("search: {budget: {bits_per_weight: [4, 5.5]}}", "5.5", "-1"),
        ("search: {pareto: true, sampler: tpe}", "tpe", "tep"),
        ("search: {storage: 'sqlite:///a.db'}", "'sqlite:///a.db'", "['sqlite:///a.db']"),
        ("seed: [0, 1]", "1", "one"),
        ("sweep: {quantize.method: [rtn, [fisher, gptq]]}", "method", "metod"),
        ("sweep: {quantize.method: [rtn, best]}", "best", "bset"),
        ("sweep: {target: [{os: ios17}, null]}", "os:", "so:"),
        ("sweep: {quantize.rules.0.scheme: [int8]}", "[int8]", "int8"),
    ],
)
def test_a_misspelt_recipe_fails(text, right, wrong):
    assert faults(text) == []
    assert faults(text.replace(right, wrong)) != []


@given(
    st.from_regex(r"(fp16|u?int[3-8]|lut[0-9])(-sym)?(-[bg][0-9]{1,2})?(-float)?", fullmatch=True)
)
def test_the_pattern_takes_the_schemes_that_the_parser_does(name):
    try:
        is_scheme = bool(parse_scheme(name))
    except InputError:
        is_scheme = False
    pattern = SCHEMA["$defs"]["Quantize"]["properties"]["scheme"]["anyOf"][0]["anyOf"][0]["pattern"]
    assert bool(re.search(pattern, name)) == is_scheme


@pytest.mark.slow
def test_reading_a_recipe_imports_no_engine():
    code = "import sys, quantlab.runs.recipe.sweeps; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"torch", "optuna", "sqlalchemy", "transformers"}.isdisjoint(imported)
