import traceback
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantlab.runs.recipe import dump_recipe, load_recipe
from quantlab.runs.recipe.document import parse_setting
from quantlab.runs.recipe.sweeps import load_sweep
from quantlab.support.errors import InputError
from quantlab.support.shipped import shipped

FULL = """\
model: HuggingFaceTB/SmolLM2-135M
task: causal-lm
tokenizer: HuggingFaceTB/SmolLM2-135M
convert: {layout: prefill, length: 512}
target: {os: ios18, compute: gpu}
calibration: {data: wikitext2-valid, samples: 32}
quantize:
  scheme: int4-b32
  method: gptq
  rules:
    - {role: embedding, scheme: int8}
    - {name: "*layers_0_*", scheme: fp16}
search:
  budget: {bits_per_weight: 5.5}
  trials: 30
evaluate: {data: wikitext2-test, samples: 16}
seed: 0
"""


@pytest.fixture
def load(tmp_path):
    def call(text, *settings, encoding="utf-8"):
        (tmp_path / "recipe.yaml").write_bytes(text.encode(encoding))
        return load_recipe(tmp_path / "recipe.yaml", dict(map(parse_setting, settings))).recipe

    return call


@pytest.mark.parametrize("name", shipped("recipes"))
def test_shipped_recipes_load_and_survive_being_written(name, load, tmp_path):
    # Some recipes leave their model, and data of its own kind, to the command line.
    text = shipped("recipes")[name].read_text()
    (tmp_path / "sample.npz").touch()
    settings = {"model": "an/id", "calibration.data": str(tmp_path)}
    overrides = {key: value for key, value in settings.items() if f"--set {key}=" in text}
    for cell in load_sweep(name, overrides).cells:
        assert load(dump_recipe(cell.file.recipe)) == cell.file.recipe


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_other_spellings_mean_the_same(encoding, load):
    typed = FULL.replace("\n", "\r\n").replace("ios18", "iOS18").replace("int8", "INT8")
    assert load(typed.replace("5.5", "55e-1"), encoding=encoding) == load(FULL)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("calibration:", "calibraton:", r"line 6 .*did you mean 'calibration'"),
        ("model:", "modle:", r"line 1 .*did you mean 'model'"),
        ("trials", "trails", r"line 15 .*did you mean 'trials'"),
        ("{role:", "{rol:", r"line 11 .*did you mean 'role'"),
        ("int4-b32", "int4-32", r"line 8 .*did you mean 'int4-b32'"),
        ("scheme: fp16", "scheme: f16", r"line 12 .*did you mean 'fp16'"),
        ("embedding", "embeding", r"line 11 .*did you mean 'embedding'"),
        ("gptq", "gtpq", r"line 9 .*did you mean 'gptq'"),
        ("ios18", "ios19", r"line 5 .*unknown OS"),
        ("wikitext2-test", "wikitext2-tst", r"line 16 .*did you mean 'wikitext2-test'"),
        ("trials: 30", "trials: 0", r"line 15 .*greater than or equal to 1"),
        ("trials: 30", "trials: true", r"line 15 .*expected a number"),
        ("5.5", ".nan", r"line 14 "),
        ("{bits_per_weight: 5.5}", "5.5", r"line 14 .*as in \{bits_per_weight: ...\}"),
        ("{bits_per_weight: 5.5}", "{}", r"line 14 .*either `bits_per_weight` or `megabytes`"),
        ("role: embedding, ", "", r"line 11 .*needs a `role` or a `name`"),
        ("calibration: {data: wikitext2-valid, samples: 32}", "", "needs `calibration`"),
        ("seed: 0", "task: tensors", r"line 17: the key 'task' is repeated"),
        ("seed: 0", "version: 2", r"line 17 .*reads recipes of version 1"),
        ('"*layers_0_*"', "*layers_0_*", r"line 12: .*put quotes around"),
        ("  trials", "\ttrials", r"line 15: .*tabs"),
        ("seed: 0", "seed: !!python/name:os.getcwd ''", r"line 17: this is not valid YAML"),
        ("model:", "```yaml\nmodel:", r"line 1: this is Markdown"),
        ("task: ", "task:\N{NO-BREAK SPACE}", r"line 2 has a no-break space"),
        ("seed: 0", "seed: &loop [*loop]", "recipe.yaml"),
    ],
)
def test_a_fault_gives_its_line_and_a_remedy(right, wrong, message, load):
    with pytest.raises(InputError, match=message):
        load(FULL.replace(right, wrong))


@pytest.mark.parametrize("level", ["[{}]", "{{<<: [{}]}}"])
def test_aliases_cannot_blow_up(level, load):
    levels = ["k0: &k0 {a: x}"]
    levels += [f"k{i}: &k{i} {level.format(', '.join([f'*k{i - 1}'] * 9))}" for i in range(1, 12)]
    with pytest.raises(InputError, match="more than 10,000 values"):
        load("\n".join(levels))
    with pytest.raises(InputError, match="--set seed expands to more than 10,000 values"):
        load(FULL, f"seed={{{', '.join(levels)}}}")


def test_merge_keys_share_a_section_and_an_override_changes_one_copy(load):
    text = (
        "model: an/id\ncalibration: &text {data: wikitext2-valid, samples: 4, context: 64}\n"
        "evaluate: {<<: *text, data: wikitext2-test}"
    )
    recipe = load(text, "calibration.context=32")
    assert (recipe.evaluate.data, recipe.evaluate.samples) == ("wikitext2-test", 4)
    assert (recipe.calibration.context, recipe.evaluate.context) == (32, 64)


@pytest.mark.parametrize(
    "value",
    [
        "!!python/object/apply:os.mkdir [{made}]",
        "!!python/object/new:os.mkdir [{made}]",
        "!!bool maybe",
        "!!timestamp never",
        "!!omap [{{a: 1}}, {{a: 2}}]",
        "!!set {{a}}",
        "!!binary AAAA",
        "{{[a]: 1}}",
        "2024-13-45",
        "9" * 5000,
        "[" * 50 + "]" * 50,
    ],
    ids=lambda value: value[:24],
)
def test_no_yaml_runs_code_or_escapes_as_a_traceback(value, load, tmp_path):
    value = value.format(made=tmp_path / "made")
    with pytest.raises(InputError, match=r"recipe\.yaml"):
        load(FULL.replace("seed: 0", f"seed: {value}"))
    with pytest.raises(InputError, match="--set seed"):
        load(FULL, f"seed={value}")
    assert not (tmp_path / "made").exists()


def test_paths_may_hold_a_tilde_spaces_and_accents(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "José"))
    data = tmp_path / "José/mes données/été 1.txt"
    data.parent.mkdir(parents=True)
    data.touch()
    for typed in ("~/mes données/été 1.txt", "José/mes données/été 1.txt"):
        recipe = load(f"model: ~/my model.mlpackage\nevaluate:\n  data: {typed}", encoding="utf-16")
        assert (recipe.model, recipe.evaluate.data) == (
            str(tmp_path / "José/my model.mlpackage"),
            str(data),
        )
        assert load(dump_recipe(recipe)) == recipe
    assert load(FULL, "evaluate.data=~/mes données/été 1.txt").evaluate.data == str(data)


def test_numbers_may_have_an_exponent(load):
    recipe = load(FULL.replace("bits_per_weight: 5.5", "megabytes: 1e-2"), "search.trials=1e2")
    assert (recipe.search.budget.megabytes, recipe.search.trials) == (0.01, 100)


URL = "postgresql://me:hunter2@db/studies"


@pytest.mark.parametrize(
    ("line", "setting"),
    [
        *((line, "seed=0") for line in (f"storage: {URL}", f"{URL}: 1", f"precision: {URL}")),
        (f"seed: {URL}", "device=cpu"),
        (f"interface: {{storage:{URL}}}", "seed=0"),
        ("interface: {tokens: postgresql://me:a,hunter2@db/studies}", "seed=0"),
        (f"language: '{URL}", "seed=0"),
        (f"language: [{URL}", "seed=0"),
        (f"language: !!int {URL}", "seed=0"),
        (f"sweep: {{search.storage: ['{URL}', sqlite:///a.db]}}", "seed=0"),
        ("", f"search.storage=['{URL}']"),
        ("", f"search.storage:{URL}"),
        ("", f"search.storage:{URL.replace('2', '2=')}"),
        ("", f"search.storag={URL}"),
        ("", f"search={URL}"),
        ("", f"search={{storage: '{URL}'"),
        ("", f"search={{storage: '{URL}'}}"),
        ("", f"search.trials={URL.replace('me:', 'me:a b')}"),
        ("", "search.trials=postgresql://db/studies?password=hunter2"),
        ("", f"evaluate.data={URL}"),
        ("", f"quantize.scheme={URL}"),
    ],
)
def test_no_error_shows_a_password(line, setting, tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text(FULL.replace("seed: 0", line))
    with pytest.raises(InputError) as raised:
        load_sweep(path, dict([parse_setting(setting)]))
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.slow
@given(st.integers(0, len(FULL)), st.integers(0, 8), st.text(":-{}[],&*!#?'\"\n 1a.~/", max_size=4))
def test_a_damaged_recipe_loads_or_gives_a_clear_error(tmp_path_factory, start, cut, inserted):
    path = tmp_path_factory.getbasetemp() / "damaged.yaml"
    path.write_text(FULL[:start] + inserted + FULL[start + cut :])
    try:
        outcome = load_recipe(path).document.path
    except InputError as error:
        outcome = error
    assert str(path) in str(outcome)


def test_settings_override_any_key(load):
    recipe = load(
        FULL,
        "search.trials=5",
        "quantize.rules.0.scheme=uint8",
        "quantize.rules[2]={role: mlp, scheme: int4}",
        "quantize.rules.1.name=*mlp*",
        "search.schemes=[int4, int8]",
        "evaluate=null",
    )
    assert (recipe.search.trials, recipe.search.schemes, recipe.evaluate) == (
        5,
        ["int4", "int8"],
        None,
    )
    assert [(r.name, r.scheme) for r in recipe.quantize.rules] == [
        (None, "uint8"),
        ("*mlp*", "fp16"),
        (None, "int4"),
    ]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("search.trails=5", "--set search.trails: .*did you mean 'trials'"),
        ("serch.trials=5", "--set serch: .*did you mean 'search'"),
        ("seed.value=5", "has no part 'value'"),
        ("quantize.rules.7.scheme=int8", "has no part '7'"),
        ("trials", "write KEY=VALUE"),
        ("search.budget={kl:0.1}", "put a space after the colon"),
        ("trials=5", "did you mean 'search.trials'"),
        ("model=null", "give --set model="),
        ("target={os: 17, os: 18}", "the key 'os' is repeated"),
    ],
)
def test_a_bad_setting_is_named(setting, message, load):
    with pytest.raises(InputError, match=message):
        load(FULL, setting)


def test_paths_start_at_the_recipe_unless_they_come_from_the_command_line(
    load, tmp_path, monkeypatch
):
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    for file in (tmp_path / "a.txt", elsewhere / "a.txt", elsewhere / "b.txt"):
        file.write_text("text")
    monkeypatch.chdir(elsewhere)
    text = "model: m.mlpackage\nevaluate: {data: a.txt}"
    assert Path(load(text).model) == tmp_path / "m.mlpackage"
    assert Path(load(text).evaluate.data) == tmp_path / "a.txt"
    assert Path(load(text, "evaluate.data=a.txt").evaluate.data) == elsewhere / "a.txt"
    with pytest.raises(InputError, match="does not exist"):
        load(text.replace("a.txt", "b.txt"))


def test_a_linked_file_keeps_the_suffix_that_says_what_it_is(tmp_path):
    (tmp_path / "0a1b2c").write_text('{"text": "a sentence"}\n')
    (tmp_path / "rows.jsonl").symlink_to("0a1b2c")
    (tmp_path / "r.yaml").write_text("model: owner/name\nevaluate: {data: rows.jsonl}")
    assert load_recipe(tmp_path / "r.yaml").recipe.evaluate.data.endswith("rows.jsonl")
