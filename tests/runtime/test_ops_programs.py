"""Control flow, lists, classifiers, box suppression and random ops."""

import coremltools as ct
import numpy as np
import pytest
import torch
from builders import build
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import types
from op_calls import CPU, assert_close, call, floats, positive

import quantlab
from quantlab.runtime.ops import OPS, control
from quantlab.support.errors import InputError


@pytest.fixture(scope="module")
def powers(tmp_path_factory):
    """A loop that lists x, x^2, ... x^count."""

    def body(x, count):
        def step(index, power, items):
            items = mb.list_write(ls=items, index=index, value=power)
            return mb.add(x=index, y=1), mb.mul(x=power, y=x), items

        limit = mb.squeeze(x=count)
        _, _, items = mb.while_loop(
            _cond=lambda index, power, items: mb.less(x=index, y=limit),
            _body=step,
            loop_vars=(0, x, mb.make_list(init_length=1, elem_shape=(2,))),
        )
        indices = mb.range_1d(start=0, end=mb.list_length(ls=items), step=1)
        return mb.list_gather(ls=items, indices=indices, name="y")

    path = tmp_path_factory.mktemp("loop") / "powers.mlpackage"
    return quantlab.load(build(path, body, [((2,), "fp32"), ((1,), "int32")]))


def test_a_loop_grows_a_list_and_is_differentiable(powers):
    assert powers.predict({"x": [2, 3], "count": [3]})["y"].tolist() == [[2, 3], [4, 9], [8, 27]]
    values = powers.prepare({"x": [2, 3], "count": [3]})
    x = values["x"].requires_grad_()
    powers.forward(values)["y"][-1].sum().backward()
    assert x.grad.tolist() == [12, 27]


def test_a_slot_that_was_never_written_holds_zeros(powers):
    assert powers.predict({"x": [2, 3], "count": [0]})["y"].tolist() == [[0, 0]]


def test_a_loop_stops_at_the_iteration_limit(powers, monkeypatch):
    monkeypatch.setattr(control, "MAX_ITERATIONS", 5)
    assert len(powers.predict({"x": [1, 1], "count": [5]})["y"]) == 5
    with pytest.raises(InputError, match=r"while_loop op .* limit of 5 iterations"):
        powers.predict({"x": [1, 1], "count": [6]})


def test_writing_leaves_the_old_list_alone_and_a_fixed_list_cannot_grow():
    old = OPS["make_list"]([torch.tensor(1)], 2, False, device=CPU)
    new = OPS["list_write"](old, 1, torch.ones(1))
    assert [OPS["list_read"](items, 1).item() for items in (old, new)] == [0, 1]
    with pytest.raises(ValueError, match="index 2 is outside a list of 2"):
        OPS["list_write"](old, 2, torch.ones(1))


def test_cond_runs_only_the_chosen_branch(tmp_path):
    def body(index):
        result = mb.cond(
            pred=mb.less(x=mb.squeeze(x=index), y=2),
            _true_fn=lambda: mb.gather(x=np.float32([5, 6]), indices=index),
            _false_fn=lambda: mb.cast(x=index, dtype="fp32"),
        )
        return mb.identity(x=result, name="y")

    model = quantlab.load(build(tmp_path / "m.mlpackage", body, [((1,), "int32")]))
    assert [model.predict({"index": [index]})["y"].item() for index in (1, 9)] == [6, 9]


def test_a_value_read_from_a_state_outlives_a_write(tmp_path):
    def body(x, total):
        before = mb.read_state(input=total)
        mb.coreml_update_state(state=total, value=mb.add(x=before, y=x))
        return mb.identity(x=before, name="y")

    inputs = [((1,), "fp16"), mb.StateTensorSpec((1,), dtype=types.fp16)]
    model = quantlab.load(build(tmp_path / "m.mlpackage", body, inputs))
    state = model.make_state()
    assert [model.predict({"x": [2]}, state)["y"].item() for _ in range(3)] == [0, 2, 4]


@pytest.mark.parametrize("labels", [["cat", "dog", "eel"], [7, 2**40, -1]])
def test_classify_gives_python_labels(tmp_path, labels):
    config = ct.ClassifierConfig(labels, predicted_feature_name="label")
    path = tmp_path / "m.mlpackage"
    build(path, lambda x: mb.identity(x=x), [((1, 3), "fp32")], classifier_config=config)
    outputs = quantlab.load(path).predict({"x": [[0.25, 0.625, 0.125]]})
    assert outputs["label"] == labels[1]
    assert type(outputs["label"]) is type(labels[1])
    assert outputs["label_probs"] == dict(zip(labels, [0.25, 0.625, 0.125], strict=True))


def overlap(a, b):
    shared = 1.0
    for axis in (0, 1):
        starts, ends = (
            [box[axis] + sign * box[axis + 2] / 2 for box in (a, b)] for sign in (-1, 1)
        )
        shared *= max(0.0, min(ends) - max(starts))
    return shared / (a[2] * a[3] + b[2] * b[3] - shared)


def suppress(boxes, scores, floor, per_class):
    kept = []
    for box in sorted(range(len(boxes)), key=lambda box: -scores[box].max()):
        rivals = [k for k in kept if not per_class or scores[k].argmax() == scores[box].argmax()]
        if scores[box].max() >= floor and all(overlap(boxes[box], boxes[k]) <= 0.3 for k in rivals):
            kept.append(box)
    return kept


@pytest.mark.parametrize("limit", [3, 40])
@pytest.mark.parametrize("per_class", [False, True])
@pytest.mark.parametrize("os", [16, 17])
def test_box_suppression_in_both_layouts(os, per_class, limit):
    boxes, scores = positive(2, 30, 4), floats(2, 30, 3, seed=1)
    options = {"iou_threshold": 0.3, "max_boxes": limit, "per_class_suppression": per_class}
    if os == 16:
        floor = options["score_threshold"] = 0.5
        *results, counts = call(
            "non_maximum_suppression", os, boxes=boxes, scores=scores, **options
        )
        assert_close(counts, (results[2] >= 0).sum(1))
    else:
        floor = -np.inf
        results = call("non_maximum_suppression", os, boxes=boxes.mT, scores=scores.mT, **options)
        results[:2] = results[0].mT, results[1].mT
    for image in range(2):
        kept = suppress(boxes[image], scores[image], floor, per_class)[:limit]
        spare = limit - len(kept)
        assert results[2][image].tolist() == kept + [-1] * spare
        for result, source in zip(results[:2], (boxes, scores), strict=True):
            assert_close(result[image], np.pad(source[image, kept], [(0, spare), (0, 0)]))


@pytest.mark.parametrize(
    ("op", "options", "mean", "deviation"),
    [
        ("random_normal", {"mean": 3.0, "stddev": 2.0}, 3, 2),
        ("random_uniform", {"low": -1.0, "high": 5.0}, 2, 3**0.5),
        ("random_bernoulli", {"prob": 0.2}, 0.2, 0.4),
    ],
)
def test_random_ops_have_their_moments_and_leave_the_global_seed(op, options, mean, deviation):
    before = torch.get_rng_state()
    first, again, other = (call(op, shape=[200, 200], seed=seed, **options) for seed in (1, 1, 2))
    assert torch.equal(torch.get_rng_state(), before)
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), rel=0.03)


def test_unseeded_ops_of_different_names_draw_independently():
    a, b = (OPS["random_normal"]([10_000], device=CPU, name=name) for name in "ab")
    assert abs(np.corrcoef(a, b)[0, 1]) < 0.05


@pytest.mark.parametrize("mode", ["logits", "probs"])
def test_random_categorical_follows_each_row(mode):
    shares = torch.tensor([[0.1, 0.0, 0.9], [0.5, 0.5, 0.0]])
    x = (2 * shares).log() if mode == "logits" else 2 * shares
    draws = call("random_categorical", x=x, mode=mode, size=20_000)
    counted = np.stack([np.bincount(row, minlength=3) / 20_000 for row in draws])
    np.testing.assert_allclose(counted, shares, rtol=0.06)
