"""The examples and links of README.md and docs/*.md; docs/testing.md gives the conventions."""

import inspect
import re
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import typer
from doc_pages import PAGES, PLACEHOLDER, ROOT, anchors_of, examples_of, links_of
from doc_stand_ins import (
    BASE,
    LANGUAGE_MODELS,
    LENGTH,
    furnish,
    save_hub,
    save_named_sets,
    shrunk,
    variables,
)
from ruamel.yaml import YAML
from run_files import read_csv, write_recipe

import quantlab
from quantlab.cli import COMMANDS, app
from quantlab.runs.recipe.document import parse_setting
from quantlab.runs.recipe.schema import Recipe
from quantlab.runs.recipe.sweeps import load_sweep

EXAMPLES = [example for page in PAGES for example in examples_of(page)]
API = ROOT / "docs/api.md"

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")]


def each(language):
    chosen = [e for e in EXAMPLES if e.language == language and (language != "sh" or e.commands)]
    return pytest.mark.parametrize("example", chosen, ids=str)


@pytest.fixture(scope="module")
def furnished(llama, llama_package, tmp_path_factory):
    """Every recipe is checked as it is written, and only then made small."""
    hub, validate = save_hub(tmp_path_factory.mktemp("hub"), llama), Recipe.model_validate

    def validate_and_shrink(recipe, **options):
        validate(recipe, **options)
        return validate(shrunk(recipe, hub), **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANTLAB_DATA", str(save_named_sets(tmp_path_factory.mktemp("data"))))
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        patch.setattr(Recipe, "model_validate", validate_and_shrink)
        with chdir(folder := tmp_path_factory.mktemp("furnished")):
            furnish(folder, hub, llama_package)
        yield folder


@pytest.fixture
def in_folder(furnished, example, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(furnished, tmp_path / "work", symlinks=True))
    for other in EXAMPLES:
        if other.page == example.page and other.file_name:
            Path(other.file_name).write_text(other.text)


def clear(out):
    """An example that writes where a stand-in lies means to start from nothing."""
    shutil.rmtree(out, ignore_errors=True)


@each("yaml")
def test_a_recipe_runs(example, in_folder):
    # A block that gives one key on several lines shows alternatives.
    lines = example.text.splitlines()
    has_alternatives = len({line.partition(":")[0] for line in lines}) == 1
    for number, text in enumerate(lines if has_alternatives else [example.text]):
        path = write_recipe(Path(f"{number}.yaml"), **BASE | YAML(typ="safe").load(text))
        assert load_sweep(path).cells
        if example.is_run:
            rows = read_csv(quantlab.run(path).folder / "results.csv")
            assert {"float", "quantized"} <= {row["variant"] for row in rows}


@each("python")
def test_python_runs(example, in_folder):
    code = compile("\n" * example.line + example.text, example.page, "exec")
    if example.is_run:
        for written in re.findall(r'(?:out=|convert_module\(.*?)"([^"]+)"', example.text):
            clear(written)
        exec(code, variables())


@each("sh")
def test_commands_run(example, in_folder, cli, monkeypatch):
    written = set()
    for command in example.commands:
        name, *words = command.words
        if command.is_synopsis or not example.is_run:
            check_arguments(name, words)
            continue
        if name == "convert" and words[0] in LANGUAGE_MODELS:
            words += ["--length", LENGTH]
        if "--out" in words and (out := words[words.index("--out") + 1]) not in written:
            clear(out)
            written.add(out)
        with monkeypatch.context() as patch:
            if name == "cache":
                patch.setenv("QUANTLAB_CACHE", str(Path("cache").absolute()))
            status, output, errors = cli(name, *words)
        assert status == 0, f"quantlab {' '.join(command.words)}\n{errors}"
        if command.output:
            Path(command.output).write_text(output)


def check_arguments(name, words):
    """Parse them as the command would, and check the recipe of a run."""
    words = ["2" if word == "N" else word for word in words]
    given = typer.main.get_command(app).commands[name].make_context(name, words).params
    if name == "run" and not PLACEHOLDER.search(given["recipe"]):
        settings = [s for s in given["settings"] or [] if not PLACEHOLDER.search(s)]
        assert load_sweep(given["recipe"], dict(map(parse_setting, settings))).cells


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for link in links_of(page):
        if not re.match(r"https?://", link):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(link)
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in links_of(PAGES[0])}
    assert [page.name for page in PAGES[1:] if page not in linked] == []


def test_every_command_is_shown():
    shown = {c.words[0] for e in EXAMPLES if e.language == "sh" for c in e.commands}
    assert COMMANDS.keys() - shown == set()


def test_the_public_names_are_those_that_the_docs_describe():
    described = re.findall(r"^\| \[?`quantlab\.(\w+)`", API.read_text(), re.MULTILINE)
    assert sorted(described) == sorted(quantlab.__all__)
    mentioned = {
        name
        for example in EXAMPLES
        if example.language == "python"
        for name in re.findall(r"\bquantlab\.(\w+)", example.text)
    }
    assert mentioned <= set(described)


def test_the_documented_signatures_are_the_real_ones():
    functions = [n for n in quantlab.__all__ if inspect.isfunction(getattr(quantlab, n))]
    assert functions
    for name in functions:
        real = inspect.signature(getattr(quantlab, name))
        bare = [p.replace(annotation=p.empty) for p in real.parameters.values()]
        signature = str(inspect.Signature(bare)).replace("'", '"')
        assert f"quantlab.{name}{signature}" in API.read_text()


def test_the_architecture_names_every_layer():
    modules = [p for p in (ROOT / "quantlab").glob("[!_]*") if p.is_dir() or p.suffix == ".py"]
    text = (ROOT / "docs/architecture.md").read_text()
    assert [p.name for p in modules if f"`{p.name}{'/' * p.is_dir()}`" not in text] == []
