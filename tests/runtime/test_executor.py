import numpy as np
import pytest
import torch
from builders import build, linear_package, mb, normal
from language_models import LENGTH, load_source

import quantlab
from quantlab.runtime.half import HalfPrecisionError
from quantlab.runtime.ops import OPS
from quantlab.support.errors import InputError
from quantlab.weights.sites import survey

TOKENS = np.arange(LENGTH)[None] * 7


def started(path, **options):
    model = quantlab.load(path, device="cpu")
    executor = model.executors[0]
    linears = [op for op in executor.function.ops if op.type == "linear"]
    return model, executor.start(model.prepare({"input_ids": TOKENS}), **options), linears


def test_an_execution_can_stop_and_resume_and_holds_only_live_values(llama_package):
    model, execution, linears = started(llama_package)
    ops = model.executors[0].function.ops
    for op in linears:
        assert execution.run_to(op)["x"].shape[1] == LENGTH
        still_read = {name for later in ops[ops.index(op) :] for name in later.reads()}
        assert execution.values.keys() <= still_read
    expected = model.predict({"input_ids": TOKENS})["logits"]
    np.testing.assert_array_equal(execution.finish()["logits"], expected)
    assert list(execution.values) == ["logits"]


def test_gradients_of_overridden_weights_equal_those_of_the_source(llama, llama_package):
    model, source = quantlab.load(llama_package, device="cpu"), load_source(llama)
    sites = survey(model.package).sites
    leaves = {
        s.name: torch.tensor(s.values(), dtype=torch.float32, requires_grad=True) for s in sites
    }
    model.predict({"input_ids": TOKENS})  # Constants decoded for inference must serve here too.
    weights = {op: leaves[site.name] for site in sites for op in site.ops}
    model.forward(model.prepare({"input_ids": TOKENS}), weights)["logits"].logsumexp(
        -1
    ).sum().backward()
    source(torch.tensor(TOKENS)).logits.logsumexp(-1).sum().backward()
    expected = {name.replace(".", "_"): p.grad for name, p in source.named_parameters()}
    for name, leaf in leaves.items():
        assert (leaf.grad - expected[name]).norm() < 3e-3 * expected[name].norm(), name


def test_an_unknown_op_is_named_on_loading(tmp_path):
    path = linear_package(tmp_path / "m.mlpackage", normal(8, 8))
    file = path / "Data/com.apple.CoreML/model.mlmodel"
    file.write_bytes(file.read_bytes().replace(b"\x06linear", b"\x06mystic"))
    with pytest.raises(InputError, match=r"cannot run: mystic \(1x\)"):
        quantlab.load(path)


def test_devices_are_checked(llama_package, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert quantlab.load(llama_package, device="auto").device.type == "cpu"
    for name in ("cuda", "mps"):
        with pytest.raises(InputError, match=f"no {name} device"):
            quantlab.load(llama_package, device=name)
    with pytest.raises(InputError, match="did you mean 'cuda'"):
        quantlab.load(llama_package, device="cude")


@pytest.mark.skipif(
    not (torch.cuda.is_available() or torch.backends.mps.is_available()), reason="no accelerator"
)
def test_an_accelerator_agrees_with_the_cpu(llama_package):
    cpu, fast = (
        quantlab.load(llama_package, device=d).predict({"input_ids": TOKENS})
        for d in ("cpu", "cuda" if torch.cuda.is_available() else "mps")
    )
    np.testing.assert_allclose(fast["logits"], cpu["logits"], atol=1e-3)


def test_fp16_rounds_as_numpy_does_and_lets_small_gradients_through(tmp_path):
    factor, x = np.float16(1.7), normal(64, scale=3)

    def body(x):
        return mb.add(x=mb.mul(x=x, y=factor), y=x, name="y")

    model = quantlab.load(
        build(tmp_path / "m.mlpackage", body, [((64,), "fp16")]), precision="fp16"
    )
    np.testing.assert_array_equal(model.predict({"x": x})["y"], x * factor + x)
    leaf = torch.tensor(x, dtype=torch.float32, requires_grad=True)
    (model.forward({"x": leaf})["y"].sum() * 1e-10).backward()
    np.testing.assert_allclose(leaf.grad, 1e-10 * (float(factor) + 1), rtol=1e-5)


def test_fp16_names_the_first_op_that_overflows(tmp_path):
    def body(x):
        squares = mb.pow(x=x, y=np.float16(2), name="squares")
        return mb.mul(
            x=x,
            y=mb.rsqrt(x=mb.reduce_mean(x=squares, keep_dims=True), epsilon=np.float16(0)),
            name="y",
        )

    path, x = build(tmp_path / "m.mlpackage", body, [((8,), "fp16")]), np.full(8, 300)
    np.testing.assert_allclose(quantlab.load(path).predict({"x": x})["y"], 1, rtol=1e-6)
    with pytest.raises(
        HalfPrecisionError, match="pow op 'squares' overflows fp16: it reaches 90000"
    ):
        quantlab.load(path, precision="fp16").predict({"x": x})


@pytest.mark.parametrize("masked", [-np.inf, -65504])
def test_fp16_allows_masks_but_names_a_wholly_masked_row(masked, tmp_path):
    def body(scores, mask):
        return mb.softmax(x=mb.add(x=scores, y=mask), name="attention")

    model = quantlab.load(
        build(tmp_path / "m.mlpackage", body, [((1, 3), "fp16")] * 2), precision="fp16"
    )
    scores = np.full((1, 3), -50)
    result = model.predict({"scores": scores, "mask": [[0, 0, masked]]})["attention"]
    np.testing.assert_array_equal(result, [[0.5, 0.5, 0]])
    with pytest.raises(HalfPrecisionError, match="softmax op 'attention' makes NaN"):
        model.predict({"scores": scores, "mask": np.full((1, 3), masked)})


@pytest.mark.parametrize("bias", [None, torch.zeros(4096), torch.arange(4096.0)])
def test_a_huge_linear_equals_torchs(bias):
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(*shape, 4, generator=generator) for shape in ((2, 1024), (4096,)))
    with torch.inference_mode():
        actual = OPS["linear"](x, weight, bias)
    torch.testing.assert_close(actual, torch.nn.functional.linear(x, weight, bias))
