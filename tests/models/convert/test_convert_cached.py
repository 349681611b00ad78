"""The layouts that take one token a call."""

import json

import numpy as np
import pytest
import torch
from builders import reload_with_coremltools
from language_models import CONFIGS, LENGTH, VOCABULARY, load_source, save_model
from run_files import write_recipe

import quantlab
from quantlab.models.convert import open_model
from quantlab.support.errors import InputError, recorded_warnings
from quantlab.weights.sites import survey

pytestmark = pytest.mark.slow

TOKENS = np.random.default_rng(7).integers(VOCABULARY, size=LENGTH)


def stepped_logits(path, precision):
    """As an app would call the package."""
    model = quantlab.load(path, precision=precision)
    state = model.make_state() if model.states else None
    caches = {n: np.zeros(kind.shape) for n, kind in model.inputs.items() if n.endswith("_cache")}
    rows = []
    for position, token in enumerate(TOKENS):
        outputs = model.predict({"input_ids": [[token]], "position": [position]} | caches, state)
        caches = {name: outputs[f"new_{name}"] for name in caches}
        rows.append(outputs["logits"].ravel())
    return torch.tensor(np.stack(rows)).float()


@pytest.mark.parametrize("layout", ["step", "stateful"])
@pytest.mark.parametrize("family", CONFIGS)
def test_stepping_matches_the_source(family, layout, llama, tmp_path):
    folder = llama if family == "llama" else save_model(tmp_path, family)
    with recorded_warnings() as warnings:
        package = open_model(str(folder), layout=layout, length=LENGTH)
    assert not warnings
    source = load_source(folder)
    with torch.no_grad():
        expected = source(torch.tensor(TOKENS[None])).logits[0].log_softmax(-1)
    actual = stepped_logits(package.path, "fp16").log_softmax(-1)
    assert (expected.exp() * (expected - actual)).sum(-1).mean() < 1e-4

    types = {op.type for op in package.functions[0].ops}
    assert "softmax" in types
    assert "scaled_dot_product_attention" not in types
    assert ("slice_update" in types) == ("write_state" in types) == (layout == "stateful")
    assert "main" in reload_with_coremltools(package.path).functions
    matrices = {
        n.replace(".", "_")
        for n, p in source.named_parameters()
        if p.ndim == 2 and p.numel() > 2048
    }
    assert {site.name for site in survey(package).sites if site.is_weight} == matrices
    attention = {site.name for site in survey(package).sites if site.roles == ("attention",)}
    assert attention == {name for name in matrices if "attn" in name}
    embedding = source.get_input_embeddings().weight.shape
    stored = {c.blob for c in package.literals() if c.type.shape == embedding and c.blob}
    assert len(stored) == {"qwen3": 2, "gpt2": 3}.get(family, 1)
    assert all(np.isfinite(c.array()).all() for c in package.literals() if c.type.dtype.is_float)


def test_state_needs_ios_18_and_steps_do_not(llama):
    with pytest.raises(InputError, match=r"needs iOS 18.*use the step layout"):
        open_model(str(llama), layout="stateful", os=17)
    with recorded_warnings() as warnings:
        assert open_model(str(llama), layout="step", length=LENGTH, os=16).os == 16
    assert not warnings


def test_a_recipe_gives_the_same_scores_in_all_layouts(llama, texts, cli, tmp_path):
    results = {}
    for layout in ("prefill", "step", "stateful"):
        recipe = write_recipe(
            tmp_path / f"{layout}.yaml",
            model=llama,
            convert={"layout": layout, "length": LENGTH},
            calibration={"data": texts / "calibration.txt", "samples": 16},
            quantize={"scheme": "int4", "method": "gptq"},
            evaluate={"data": texts / "test.txt", "context": 20},
            precision="fp16" if layout == "stateful" else "fp32",
        )
        results[layout] = quantlab.run(recipe, tmp_path / layout)
        assert not results[layout].warnings
        rows, first = results[layout].rows, results["prefill"].rows
        assert rows["float"]["perplexity"] == pytest.approx(first["float"]["perplexity"], rel=1e-3)
        assert rows["quantized"]["kl"] == pytest.approx(first["quantized"]["kl"], rel=0.1)
        assert rows["quantized"]["tokens"] == 16 * 19

    package = open_model(str(llama), layout="stateful", length=LENGTH).path
    _, output, _ = cli(
        "eval", package, "--data", texts / "test.txt", "--reference", llama, "--json"
    )
    assert json.loads(output)["kl"] < 1e-5
