import json
import math
import tracemalloc
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import transformers
from encoder_models import save_vision
from language_models import CONFIGS, LENGTH, save_model
from safetensors.torch import load_file, save_file

from quantlab.models.convert import (
    causal_lm,
    export,
    forecast_conversion,
    is_converted,
    lazy_tensor,
    open_model,
    pretrained,
    tensor_shapes,
)
from quantlab.models.convert.lazy_tensor import LazyTensor, loading_lazily
from quantlab.support.errors import InputError

SIZES = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}


def save(folder, config, dtype=torch.bfloat16, edit=None):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    if edit:
        with torch.no_grad():
            edit(model)
    model.to(dtype).save_pretrained(folder, max_shard_size="40KB")
    return folder


def files_of(package):
    return {
        f.relative_to(package.path): f.read_bytes()
        for f in package.path.rglob("*.*")
        if f.is_file()
    }


def converted_both_ways(folder, monkeypatch, **options):
    """The second conversion loads the whole model, and uses coremltools' own passes."""
    monkeypatch.setenv("QUANTLAB_CACHE", str(folder / "lazy"))
    lazy = files_of(open_model(str(folder), **options))
    monkeypatch.setenv("QUANTLAB_CACHE", str(folder / "whole"))
    monkeypatch.setattr(pretrained, "loading_lazily", nullcontext)
    monkeypatch.setattr(export, "CAST_PASS", "common::add_fp16_cast")
    return lazy, files_of(open_model(str(folder), **options))


def make_odd(model):
    """Two equal weights, two that differ only at their end, and one that overflows fp16."""
    attention, mlp = model.model.layers[0].self_attn, model.model.layers[0].mlp
    attention.k_proj.weight.copy_(attention.q_proj.weight)
    mlp.up_proj.weight.copy_(mlp.gate_proj.weight)[-1, -1] += 1
    attention.v_proj.weight[5].zero_()
    attention.o_proj.weight[0, 5] = 1e5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "dtype", "edit", "layout"),
    [
        (transformers.LlamaConfig(**SIZES), torch.float32, make_odd, "stateful"),
        (transformers.GPT2Config(**SIZES), torch.bfloat16, None, "prefill"),
        (transformers.GPTNeoXConfig(**SIZES), torch.float16, None, "step"),
    ],
    ids=["duplicates", "transposed and tied", "renamed"],
)
def test_streaming_changes_no_byte(config, dtype, edit, layout, tmp_path, monkeypatch):
    save(tmp_path, config, dtype, edit)
    lazy, whole = converted_both_ways(tmp_path, monkeypatch, layout=layout, length=8)
    assert len(whole) == 3
    assert lazy == whole


@pytest.mark.slow
def test_an_image_model_streams_and_is_known_despite_a_vocabulary(tmp_path, monkeypatch):
    save_vision(tmp_path, "beit", ["cat", "dog"], **SIZES, patch_size=8, image_size=32)
    lazy, whole = converted_both_ways(tmp_path, monkeypatch)
    assert lazy == whole
    assert open_model(str(tmp_path)).metadata["quantlab.task"] == "image"


@pytest.mark.slow
def test_experts_that_are_fused_on_loading_stay_lazy(tmp_path):
    save(tmp_path, transformers.MixtralConfig(**SIZES, num_key_value_heads=4, num_local_experts=3))
    assert any(".experts.2." in name for name in tensor_shapes(str(tmp_path)))
    whole = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    with loading_lazily():
        lazy = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert any(weight.ndim == 3 for weight in lazy.parameters())
    for ours, theirs in zip(lazy.parameters(), whole.parameters(), strict=True):
        assert isinstance(ours, LazyTensor) == (ours.numel() >= 64 * 64)
        assert torch.equal(ours, theirs)


@pytest.mark.slow
def test_a_conversion_holds_no_weight_that_it_is_not_using(tmp_path, monkeypatch):
    """At the end of coremltools' passes, NumPy would hold every weight in fp16."""
    config = transformers.GPT2Config(**SIZES | {"hidden_size": 512, "num_hidden_layers": 2})
    total = sum(map(math.prod, tensor_shapes(str(save(tmp_path, config))).values()))
    convert, held, kinds = export.ct.convert, [], set()

    def watched(program, **options):
        kinds.update(type(p) for p in program.parameters() if p.ndim == 2)
        tracemalloc.start()
        model = convert(program, **options)
        arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        held.extend(t.size for t in tracemalloc.take_snapshot().filter_traces([arrays]).traces)
        tracemalloc.stop()
        return model

    monkeypatch.setattr(export.ct, "convert", watched)
    open_model(str(tmp_path), length=8)
    assert kinds == {LazyTensor}
    assert 0 < sum(held) < total / 10


@pytest.fixture
def pair(tmp_path):
    """A lazy weight, and the same as a plain tensor."""
    file = tmp_path / "model.safetensors"
    save_file({"w": torch.randn(96, 128).bfloat16()}, file)
    return lazy_tensor._Shard(file).get_slice("w"), load_file(file)["w"].float()


def test_writes_reach_views_but_not_copies(pair):
    def edited(weight):
        copy, view, joined = weight.clone(), weight.T[3:], torch.cat([weight, weight])
        weight.data[7].zero_()
        weight.reshape(-1).div_(3)
        weight.T.reshape(-1).zero_()
        replaced = weight.clone()
        joined.data = joined.data * 2
        return weight, copy, view, joined, replaced, weight.view(torch.int32)

    for ours, theirs in zip(*map(edited, pair), strict=True):
        assert torch.equal(ours, theirs)


@pytest.mark.parametrize(
    "use",
    [
        lambda w: -w * np.float32(1.1),
        lambda w: np.transpose(w, (1, 0)).astype(np.float16).reshape(-1)[:100],
        lambda w: w.astype(np.float16).astype(np.float32) / 3,
        lambda w: np.expand_dims(w, (0, -1)).transpose(3, 2, 1, 0).flatten(),
        lambda w: np.concatenate([w[::2], w[::-1], w[[3, 1]]]),
        lambda w: np.ones((2, 96), np.float32) @ w,
        lambda w: np.frombuffer(w.T.astype(np.float16).tobytes(), np.uint16),
        lambda w: w.reshape(128, 96, order="F"),
        lambda w: w.flatten("F"),
        lambda w: w.diagonal(1),
        lambda w: w[4, 5],
        lambda w: [w != w, w != w.astype(np.float16)],
        lambda w: [np.allclose(w, w + step, rtol=0, atol=1e-3) for step in (1e-4, 1e-2)],
    ],
)
def test_numpy_gets_the_real_values(use, pair):
    ours, theirs = (np.asarray(use(weight.numpy())) for weight in pair)
    np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.slow
def test_a_conversion_is_forecast_and_found_without_converting(tmp_path):
    model = str(save_model(tmp_path, "qwen3"))
    weights = load_file(tmp_path / "model.safetensors")
    assert tensor_shapes(model) == {name: weight.shape for name, weight in weights.items()}
    forecast = forecast_conversion(model, length=LENGTH)
    assert not is_converted(model, length=LENGTH)
    package = open_model(model, length=LENGTH)
    assert is_converted(model, length=LENGTH)
    assert is_converted(str(package.path))
    assert not is_converted(model, length=LENGTH, fused_attention=True)
    (file,) = package.path.rglob("weight.bin")
    assert forecast.package == pytest.approx(file.stat().st_size, rel=0.05)


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        (["--length", 2**21], "--length to"),
        (["--length", 2**21, "--layout", "step"], "--length to"),
        (["--length", 4096, "--memory", "1GB"], "--memory to"),
        (["--memory", "100MB"], "set `memory` or --memory to"),
    ],
)
def test_what_cannot_fit_is_refused_at_once(options, remedy, cli, tmp_path, monkeypatch):
    config = CONFIGS["llama"]()
    config.max_position_embeddings = 2**21
    monkeypatch.delattr(causal_lm, "convert_causal_lm")
    out = tmp_path / "out.mlpackage"
    status, _, errors = cli("convert", save(tmp_path / "model", config), "--out", out, *options)
    assert status == 2
    assert "B of memory" in errors
    assert remedy in errors
    assert not out.exists()


def test_running_out_of_memory_gives_one_message(llama, monkeypatch):
    monkeypatch.setattr(causal_lm, "convert_causal_lm", lambda *_: torch.empty(2**50))
    with pytest.raises(InputError, match="memory ran out while converting"):
        open_model(str(llama), length=5)


def test_a_cut_off_shard_is_named(tmp_path):
    save(tmp_path, transformers.LlamaConfig(**SIZES))
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    shard = tmp_path / index["weight_map"]["lm_head.weight"]
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(InputError, match=f"{shard.name}, which is damaged or cut off"):
        open_model(str(tmp_path))
