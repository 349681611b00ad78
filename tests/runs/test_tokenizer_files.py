"""A run's folder holds the tokenizer that the run was scored with."""

import json
import shutil

import pytest
from language_models import save_beginning
from run_files import write_recipe

import quantlab
from quantlab.support.errors import QuantlabWarning
from quantlab.tasks.tokenizer_files import tokenizer_files

pytestmark = pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")


@pytest.fixture
def run(llama_package, texts, tmp_path):
    def call(force=False, **keys):
        data = {"data": texts / "test.txt", "samples": 1}
        recipe = write_recipe(tmp_path / "r.yaml", model=llama_package, evaluate=data, **keys)
        return quantlab.run(recipe, tmp_path / "out", force=force)

    return call


def test_the_folder_alone_gives_the_runs_scores(run, llama, texts, cli, tmp_path):
    save_beginning(other := tmp_path / "other", "^ $A", "{{ messages }}")
    result = run(tokenizer=other)
    assert (result.folder / "chat_template.jinja").read_text() == "{{ messages }}"
    shutil.rmtree(other)
    flags = "--data", texts / "test.txt", "--samples", 1, "--json"
    for reference in ((), ("--reference", llama)):
        again = json.loads(cli("eval", result.package, *flags, *reference)[1])
        assert again["bos"]
        assert again["perplexity"] == pytest.approx(result.rows["quantized"]["perplexity"])

    # The next run's tokenizer replaces it, and leaves none of its files.
    assert not any("tokenizer" in warning for warning in run().warnings)
    assert not (result.folder / "chat_template.jinja").exists()
    assert (result.folder / "tokenizer.json").read_bytes() == (
        llama / "tokenizer.json"
    ).read_bytes()


def test_a_users_file_of_the_same_name_stays(run, llama, tmp_path):
    (out := tmp_path / "out").mkdir()
    copy = shutil.copy(llama / "tokenizer.json", out)
    assert (run().folder / "config.json").exists()
    (out / "config.json").write_text("mine")
    assert any("has another config.json" in warning for warning in run(force=True).warnings)
    assert (out / "config.json").read_text() == "mine"
    assert [str(path) for path in out.glob("tokenizer*")] == [copy]


def test_a_copy_stands_for_its_source_only_if_nothing_is_left_behind(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    (folder / "tokenizer_config.json").unlink()
    files = tokenizer_files(None, str(folder))
    assert files.metadata
    assert json.loads(files.contents["tokenizer_config.json"])["tokenizer_class"]
    (folder / "modules.json").write_text("[]")
    assert not tokenizer_files(None, str(folder)).metadata
    with pytest.warns(QuantlabWarning, match="no tokenizer is written"):
        assert not tokenizer_files(None, str(tmp_path / "absent")).contents
