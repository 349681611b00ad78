import json
import shutil
from dataclasses import replace
from importlib.metadata import version

import numpy as np
import pytest
import torch
from builders import reload_with_coremltools
from language_models import CONFIGS, LENGTH, VOCABULARY, load_source, save_model

import quantlab
from quantlab.mil.read import read_package
from quantlab.models.convert import CONVERTERS, causal_lm, layouts, open_model, pinned
from quantlab.models.convert.source import find_source
from quantlab.support.cache import fingerprint
from quantlab.support.errors import InputError
from quantlab.support.trust import trusting
from quantlab.tasks.language.model import LanguageModel
from quantlab.tasks.language.text_model import TextModel, Words
from quantlab.tasks.tokenizer import tokenizer_name
from quantlab.weights.sites import survey

pytestmark = pytest.mark.slow

TOKENS = np.random.default_rng(7).integers(VOCABULARY, size=(1, LENGTH))


def kl_to_source(folder, package, precision="fp32"):
    with torch.no_grad():
        expected = load_source(folder)(torch.tensor(TOKENS)).logits.log_softmax(-1)
    logits = quantlab.load(package, precision=precision).predict({"input_ids": TOKENS})["logits"]
    return (expected.exp() * (expected - torch.tensor(logits).log_softmax(-1))).sum(-1).mean()


@pytest.mark.parametrize("family", CONFIGS)
def test_a_conversion_matches_its_source(family, cli, tmp_path):
    folder, out = save_model(tmp_path / family, family), tmp_path / "float.mlpackage"
    status, _, errors = cli("convert", folder, "--out", out, "--length", LENGTH)
    assert status == 0, errors
    assert [line for line in errors.splitlines() if not line.startswith("Converting")] == []
    assert kl_to_source(folder, out) < 1e-5

    model, package = quantlab.load(out), read_package(out)
    assert {name: str(kind) for name, kind in model.inputs.items()} == {"input_ids": "int32[1, 32]"}
    assert (list(model.outputs), package.os) == (["logits"], 18)
    assert "main" in reload_with_coremltools(out).functions
    parameters = {n.replace(".", "_") for n, _ in load_source(folder).named_parameters()}
    assert {site.name for site in survey(package).sites if site.is_weight} <= parameters
    floats = [c.array() for c in package.literals() if c.type.dtype.is_float]
    assert all(np.isfinite(array).all() for array in floats)

    # A short text needs no padding.
    text, whole = (
        TextModel(LanguageModel(model), Words(str(folder))),
        model.predict({"input_ids": TOKENS}),
    )
    assert text.fewest_positions == 1
    np.testing.assert_allclose(text.logits(TOKENS[0, :11]), whole["logits"][0, :11], atol=1e-4)


@pytest.mark.parametrize(("family", "size"), [("qwen3", 3e4), ("gemma3", 3e3), ("llama", 1e-3)])
def test_norms_are_safe_in_fp16_for_huge_and_tiny_activations(family, size, tmp_path):
    def rescale(model):
        model.get_input_embeddings().weight.mul_(size)
        model.model.norm.weight.fill_(-0.999 if family == "gemma3" else 1.0)

    folder = save_model(tmp_path, family, rescale)
    package = open_model(str(folder), length=LENGTH)
    assert kl_to_source(folder, package.path, "fp16") < 1e-3


@pytest.mark.parametrize("os", [15, 17])
def test_older_targets_convert(os, llama):
    package = open_model(str(llama), length=LENGTH, os=os)
    assert package.os == os
    assert kl_to_source(llama, package.path) < 1e-5


def test_a_conversion_is_cached_until_the_weights_change(tmp_path, monkeypatch):
    first = open_model(str(save_model(tmp_path, "gpt2")), length=8)
    with monkeypatch.context() as patch:
        patch.delattr(causal_lm, "convert_causal_lm")
        assert open_model(str(tmp_path), length=8).path == first.path
    save_model(tmp_path, "gpt2", lambda model: model.lm_head.weight.mul_(2))
    assert open_model(str(tmp_path), length=8).digest != first.digest


def test_a_damaged_conversion_is_made_again(llama, llama_package, tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTLAB_CACHE", str(tmp_path))
    monkeypatch.setattr(
        causal_lm, "convert_causal_lm", lambda job, *_: shutil.copytree(llama_package, job.out)
    )
    (weights,) = open_model(str(llama), length=LENGTH).path.rglob("weight.bin")
    with weights.open("r+b") as file:
        file.seek(5000)
        file.write(bytes(100))
    with pytest.warns(quantlab.QuantlabWarning, match="conversions is damaged"):
        assert open_model(str(llama), length=LENGTH).digest == read_package(llama_package).digest


@pytest.mark.parametrize(
    ("file", "content", "named"),
    [
        ("model.safetensors.index.json", {"weight_map": {"w": "b.safetensors"}}, "b.safetensors"),
        ("config.json", {"transformers_weights": "own.safetensors"}, "own.safetensors"),
        ("modules.json", [{"path": "stages/dense"}], "stages/dense/model.safetensors"),
        ("adapter_config.json", {}, "adapter_model.safetensors"),
        ("preprocessor_config.json", {"auto_map": {"AutoImageProcessor": "own.Own"}}, "own.py"),
    ],
)
def test_the_key_covers_the_files_that_a_model_names(file, content, named, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    (folder / file).write_text(json.dumps(content))
    (folder / named).parent.mkdir(parents=True, exist_ok=True)

    def key_after(changed, text):
        (folder / changed).write_text(text)
        source = find_source(str(folder))
        with trusting(True):
            return source.digest, source.further_digests

    assert key_after(named, "one") != key_after(named, "two") == key_after("notes.txt", "mine")


def test_a_revision_is_taken_and_recorded_offline(llama, llama_package, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository, commits = tmp_path / "models--owner--name", {"v1": "a" * 40, "main": "b" * 40}
    (repository / "refs").mkdir(parents=True)
    for tag, commit in commits.items():
        (repository / "refs" / tag).write_text(commit)
    shutil.copytree(llama, repository / "snapshots" / commits["v1"])
    save_model(repository / "snapshots" / commits["main"], "gpt2")

    old = f"owner/name@{commits['v1']}"
    assert pinned("owner/name") == f"owner/name@{commits['main']}"
    assert pinned("owner/name@v1") == pinned(old) == old
    assert pinned(str(llama)) == str(llama)
    package = open_model("owner/name@v1", length=LENGTH)
    assert package.digest == read_package(llama_package).digest
    assert tokenizer_name(package, None) == old
    with pytest.raises(InputError, match="owner/name@v2"):
        open_model("owner/name@v2")


def test_a_new_version_of_the_converter_converts_again(llama, monkeypatch):
    first = open_model(str(llama), length=LENGTH, fused_attention=True)
    source = find_source(str(llama))
    libraries = [version(name) for name in ("coremltools", "torch", "transformers")]
    released_key = fingerprint(1, libraries, source.name, source.digest, "prefill", LENGTH, 18)
    assert first.path.stem == released_key

    monkeypatch.setattr(
        causal_lm, "convert_causal_lm", lambda job, *_: shutil.copytree(first.path, job.out)
    )
    paths = {first.path}
    for number in (2, 3):
        newer = replace(CONVERTERS["causal-lm"], version=number)
        monkeypatch.setitem(CONVERTERS, "causal-lm", newer)
        paths.add(open_model(str(llama), length=LENGTH, fused_attention=True).path)
    assert len(paths) == 3


def test_a_wrong_conversion_is_refused_and_not_cached(tmp_path, monkeypatch):
    folder = str(save_model(tmp_path, "gpt2"))
    with monkeypatch.context() as patch:
        patch.setattr(layouts, "MASKED", 0.0)
        with pytest.raises(InputError, match="differs from its source"):
            open_model(folder, length=LENGTH)
    assert kl_to_source(folder, open_model(folder, length=LENGTH).path) < 1e-5


def test_faults_in_the_source_are_named(tmp_path):
    folder = save_model(tmp_path / "gpt2", "gpt2")
    with pytest.raises(InputError, match="has 64 positions, fewer than the length 512"):
        open_model(str(folder))
    with pytest.raises(InputError, match="does not exist"):
        open_model(str(tmp_path / "absent"))
    (folder / "model.safetensors").write_bytes(b"cut off")
    with pytest.raises(InputError, match="transformers cannot load"):
        open_model(str(folder))
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="does not load pickled weights"):
        open_model(str(folder))
    with pytest.raises(InputError, match=r"no config\.json"):
        open_model(str(tmp_path))
