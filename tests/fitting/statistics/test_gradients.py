"""Gradients and drift, against hooks on the transformers model."""

import numpy as np
import pytest
import torch
from language_models import load_source
from method_inputs import calibration_for

from quantlab.fitting.statistics import gradients, hessians
from quantlab.fitting.statistics.matrices import as_matrix, as_weight, stored_weight
from quantlab.runtime.saved_work import SavedWork
from quantlab.tasks.distributions import fisher_probe, mean_kl
from quantlab.weights.schemes.layout import Layout

DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def setting(llama_package, texts):
    return calibration_for(llama_package, texts / "calibration.txt", samples=4)


@pytest.fixture
def exact_products(monkeypatch):
    for module in (gradients, hessians):
        monkeypatch.setattr(module, "product_dtype", lambda *_: torch.float32)


def site_of(setting, name):
    return next(s for s in setting.sites if s.name == name.replace(".", "_") + "_weight")


def traced(model, name, tokens):
    """The logits, and a module's input and output."""
    kept = []
    hook = model.get_submodule(name).register_forward_hook(lambda _, i, o: kept.extend([i[0], o]))
    logits = model(torch.tensor(tokens).long(), use_cache=False).logits[0]
    hook.remove()
    return logits, *kept


def close(actual, expected, tolerance=5e-3):
    return torch.linalg.norm(actual - expected) <= tolerance * torch.linalg.norm(expected)


def profile_and_oracle(setting, llama, tmp_path, name):
    """Our profile, and each sample's input and output gradient by torch, for the same labels."""
    path, samples = tmp_path / "profile.npz", setting.data.samples
    gradients.write_profile(
        path, setting.runner, setting.task, samples, setting.sites, 0, SavedWork(None)
    )
    model, generator, found = load_source(llama), torch.Generator().manual_seed(0), {}
    for index in torch.randperm(len(samples), generator=generator):
        logits, x, y = traced(model, name, samples[index].load()["input_ids"])
        draws = torch.rand(len(logits) - 1, 1, generator=generator)
        labels = torch.searchsorted(logits[:-1].detach().softmax(-1).cumsum(-1), draws)[:, 0]
        loss = torch.nn.functional.cross_entropy(logits[:-1], labels, reduction="sum")
        (d,) = torch.autograd.grad(loss / (2 * len(labels)) ** 0.5, y)
        found[samples[index].digest] = x[0].detach(), d[0]
    x, d = (torch.cat(parts) for parts in zip(*found.values(), strict=True))
    return gradients.Profile(path, torch.device("cpu")), x, d


@pytest.mark.usefixtures("exact_products")
def test_rows_and_positions_are_weighted_by_their_gradients(setting, llama, tmp_path):
    profile, x, d = profile_and_oracle(setting, llama, tmp_path, DOWN)
    site = site_of(setting, DOWN)
    weighted = d * x.norm(dim=1, keepdim=True)
    covariance = weighted.T @ weighted
    sizes = covariance.diagonal().sqrt()
    assert close(profile.gradients(site).rows, covariance.diagonal())
    assert close(profile.gradients(site).correlation, covariance / sizes / sizes[:, None])

    weights = d.square().sum(1) ** 0.7
    weights = weights / weights.mean() + 0.02
    found = hessians.input_statistics(setting.runner, setting.data.samples, [site], profile=profile)
    assert close(next(found)[1].hessian[0], (x.T * weights) @ x)


@pytest.mark.usefixtures("exact_products")
def test_a_tied_embedding_has_a_hessian_for_each_use(setting, llama, tmp_path):
    site = site_of(setting, "model.embed_tokens")
    profile, _, d = profile_and_oracle(setting, llama, tmp_path, "model.embed_tokens")
    assert close(profile.gradients(site).lookups, d.T @ d)
    profile, x, d = profile_and_oracle(setting, llama, tmp_path, "lm_head")
    assert close(profile.gradients(site).products, (x.T * d.square().sum(1)) @ x)


def test_fast_products_give_nearly_the_same_profile(setting, tmp_path, monkeypatch):
    site, rows = site_of(setting, DOWN), []
    for dtype in (torch.float32, torch.bfloat16):
        monkeypatch.setattr(gradients, "product_dtype", lambda *_, dtype=dtype: dtype)
        path = tmp_path / f"{dtype}.npz"
        gradients.write_profile(
            path,
            setting.runner,
            setting.task,
            setting.data.samples,
            setting.sites,
            0,
            SavedWork(None),
        )
        rows.append(gradients.Profile(path, torch.device("cpu")).gradients(site).rows)
    # Some of the drawn labels differ too.
    assert close(*rows, tolerance=0.2)


@pytest.mark.usefixtures("exact_products")
def test_drift_compares_the_two_models_at_the_input_and_in_the_stream(setting, llama):
    first, site = site_of(setting, "model.layers.0.mlp.up_proj"), site_of(setting, DOWN)
    weights, found, wide = {}, {}, "model.layers.1.mlp.up_proj"
    wanted = [first, site, site_of(setting, wide)]
    for sites, statistics in hessians.input_statistics(
        setting.runner, setting.data.samples, wanted, weights=weights, float_weights={}
    ):
        found[sites[0]] = statistics
        weights |= dict.fromkeys(first.ops, 0.5 * stored_weight(first, torch.device("cpu")))

    exact, changed = load_source(llama), load_source(llama)
    changed.get_submodule("model.layers.0.mlp.up_proj").weight.data *= 0.5

    @torch.no_grad()
    def inputs(model, name):
        return torch.cat(
            [traced(model, name, s.load()["input_ids"])[1][0] for s in setting.data.samples]
        )

    norm, given = "model.layers.1.post_attention_layernorm", inputs(changed, DOWN)
    assert not found[first].drift.inputs.any()
    assert close(found[site].hessian[0], given.T @ given)
    assert found[site].drift.inputs is None
    output_gap = (inputs(exact, DOWN) - given) @ exact.get_submodule(DOWN).weight.detach().T
    stream_gap = inputs(exact, norm) - inputs(changed, norm)
    assert close(found[site].drift.residual.sum(0)[0], (output_gap + stream_gap).T @ given)
    gap, given = inputs(exact, wide) - inputs(changed, wide), inputs(changed, wide)
    assert close(found[site_of(setting, wide)].drift.inputs.sum(0)[0], gap.T @ given)


def test_kl_and_its_gradient_equal_torch_s_own():
    generator = torch.Generator().manual_seed(0)
    ours, theirs = (torch.randn(300, 2000, generator=generator) for _ in range(2))
    ours.requires_grad_()
    plain = torch.nn.functional.kl_div(
        ours.log_softmax(-1), theirs.log_softmax(-1), reduction="batchmean", log_target=True
    )
    fast = mean_kl(ours, theirs)
    assert fast.item() == pytest.approx(plain.item(), rel=1e-5)
    torch.testing.assert_close(*(torch.autograd.grad(3 * kl, ours)[0] for kl in (fast, plain)))


def test_classes_that_both_models_rule_out_add_nothing():
    logits = torch.tensor([[0.0, 1.0, -torch.inf]], requires_grad=True)
    for loss in (mean_kl(logits, logits.detach()), fisher_probe(logits, torch.Generator())):
        assert loss.isfinite()
        assert torch.autograd.grad(loss, logits)[0].isfinite().all()


@pytest.mark.parametrize(
    "layout",
    [Layout((4, 6), (1, 0)), Layout((6, 4, 3), (1, 0, 2), 2), Layout((2, 3, 5), (2, 1, 0))],
)
def test_tensors_are_laid_out_as_arrays_are(layout):
    weight = np.arange(layout.size).reshape(layout.shape)
    matrix = as_matrix(layout, torch.tensor(weight))
    np.testing.assert_array_equal(matrix, layout.to_matrix(weight))
    np.testing.assert_array_equal(as_weight(layout, matrix), weight)
