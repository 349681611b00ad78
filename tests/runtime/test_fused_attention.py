"""Spelt-out attention runs as one op, with the results and gradients of the separate ops."""

import numpy as np
import pytest
import torch
from builders import build, normal
from coremltools.converters.mil import Builder as mb

from quantlab.mil.read import read_package
from quantlab.runtime import executor
from quantlab.runtime.model import Model

SHAPE = (1, 2, 160, 8)
KEYS = normal(*SHAPE, dtype=np.float32)
CAUSAL = np.triu(np.full((160, 160), -30000, np.float32), 1)
HIDDEN_ROW = np.where(np.arange(160)[:, None] == 3, -np.inf, CAUSAL).astype(np.float32)


def attend(q, k, v, mask=None, scale=None, transposed=False):
    k = mb.transpose(x=k, perm=[0, 1, 3, 2]) if transposed else k
    scores = mb.matmul(x=q, y=k, transpose_y=not transposed)
    scores = scores if scale is None else mb.mul(x=scores, y=scale)
    weights = mb.softmax(x=scores if mask is None else mb.add(x=scores, y=mask))
    return mb.matmul(x=weights, y=v), weights


FORMS = {
    "bare": (True, lambda q, k, v: attend(q, k, v)[0]),
    "causal": (True, lambda q, k, v: attend(q, k, v, CAUSAL, 0.3, transposed=True)[0]),
    "hidden_row": (True, lambda q, k, v: attend(q, k, v, HIDDEN_ROW)[0]),
    "weights_returned": (False, lambda q, k, v: attend(q, k, v, CAUSAL)),
    "constant_keys": (False, lambda q, k, v: attend(q, KEYS, mb.add(x=k, y=v))[0]),
    "widening_mask": (False, lambda q, k, v: attend(q, k, v, normal(3, 1, 1, 160, dtype="f"))[0]),
}


@pytest.mark.parametrize("name", FORMS)
def test_fusing_changes_no_result(name, tmp_path, monkeypatch):
    is_fused, body = FORMS[name]
    package = read_package(build(tmp_path / "m.mlpackage", body, [(SHAPE, "fp32")] * 3))

    def run():
        model = Model(package)
        inputs = {n: torch.tensor(normal(*SHAPE, seed=ord(n), scale=1, dtype="f")) for n in "qkv"}
        outputs = list(model.forward({n: x.requires_grad_() for n, x in inputs.items()}).values())
        gradients = torch.autograd.grad(outputs[0].square().sum(), list(inputs.values()))
        steps = model.executors[0].steps[model.executors[0].function.block]
        return outputs + list(gradients) * (name != "hidden_row"), {s.op.type for s in steps}

    actual, types = run()
    monkeypatch.setattr(executor, "fused_attentions", lambda _: {})
    expected, plain_types = run()
    assert ("softmax" not in types, "softmax" in plain_types) == (is_fused, True)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
