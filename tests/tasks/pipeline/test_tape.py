import tracemalloc

import numpy as np
import pytest
import torch
import transducer
from builders import normal

import quantlab
from quantlab.mil.parts import read_model
from quantlab.runtime import store
from quantlab.runtime.model import Model
from quantlab.tasks.pipeline import tape
from quantlab.tasks.pipeline.parts import Models, parts_of
from quantlab.tasks.pipeline.replay import Replay
from quantlab.tasks.pipeline.tape import TapeRecorder


def values(seed, *shape):
    return normal(*(shape or [16]), seed=seed, dtype=np.float32)


def stepped(steps, most, phase=0.0, width=16):
    """A cache returns to its part, whose other output goes to a head."""
    recorder, cache = TapeRecorder(most, phase), values(0, width)
    for step in range(steps):
        given, cache, hidden = {"cache": cache}, values((1, step), width), values((2, step))
        recorder("step", given | {"at": np.array([step])}, {"cache_out": cache, "hidden": hidden})
        recorder("head", {"x": hidden}, {"logits": values((3, step))})
    return recorder.finish()


def steps_of(kept, part):
    return [call.number // 2 for call in kept.calls if call.part == part]


def test_the_calls_that_are_kept_span_the_loop_in_step_with_none_of_its_periods():
    kept = stepped(600, most=24)
    heads = steps_of(kept, "head")
    assert kept.counts == {"step": 600, "head": 600}
    assert len(heads) == 24
    assert heads == steps_of(kept, "step")
    assert max(np.diff([0, *heads, 600])) < 2 * 600 / 24
    assert all({step % period for step in heads} == set(range(period)) for period in (2, 3, 4, 8))
    assert set(heads).isdisjoint(steps_of(stepped(600, most=24, phase=0.5), "head"))
    assert kept.inner == {"step.cache_out", "step.hidden"}


def test_memory_does_not_grow_with_the_loop(monkeypatch):
    monkeypatch.setattr(tape, "_BYTES_A_CALL", 2**13)
    tracemalloc.start()
    try:
        kept = stepped(100, most=32, width=2**13)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # A step has 64 KiB in and out, so there is room for the first and three more.
    assert len(steps_of(kept, "step")) == len(steps_of(kept, "head")) == 4
    assert peak < 16 * 2**15


def test_a_tape_that_does_not_fit_is_mapped_and_reads_the_same():
    plain = stepped(8, most=8, width=2**12 + 1)
    with store.bounded(1):
        mapped = stepped(8, most=8, width=2**12 + 1)
    assert mapped.calls[0].given["cache"].base.base.untyped_storage().filename
    for ours, theirs in zip(mapped.calls, plain.calls, strict=True):
        np.testing.assert_equal(ours.given, theirs.given)
    assert np.array_equal(mapped.calls[2].given["cache"], values((1, 0), 2**12 + 1))


def test_the_digest_covers_calls_that_are_not_kept():
    def digest(odd):
        recorder = TapeRecorder(1, 0.0)
        for step in range(9):
            recorder("part", {"x": values(step) * (2 if step == odd else 1)}, {})
        return recorder.finish().digest

    assert digest(None) == digest(None)
    assert len({digest(odd) for odd in (None, *range(9))}) == 10


def test_arrays_that_the_user_changes_afterwards_are_recorded_as_they_were():
    recorder, buffer, output = TapeRecorder(8, 0.0), values(0), values(1)
    recorder("first", {"x": buffer}, {"y": output})
    buffer += 1
    output *= 2
    recorder("second", {"x": output}, {})
    first, second = recorder.finish().calls
    assert np.array_equal(first.given["x"], values(0))
    assert np.array_equal(second.given["x"], 2 * values(1))


def test_parts_that_feed_each_other_make_no_long_chain():
    recorder, x = TapeRecorder(2, 0.0), values(0)
    for step in range(1, 200):
        given, x = {"x": x}, values(step)
        recorder("ab"[step % 2], given, {"y": x})
    assert len(recorder.finish().calls) <= 6


@pytest.mark.slow
@pytest.mark.parametrize("most", [3, 100])
def test_a_replay_gives_what_the_calls_gave(most, tmp_path):
    folder = transducer.save_transducer(tmp_path / "asr")
    parts, aliases = parts_of(Model(read_model(folder)), None)
    recorder, logits = TapeRecorder(most, 0.3), {}
    models = Models(parts, aliases, recorder)
    frames = models["encoder"].predict({"audio": transducer.sound(0)[None]})["frames"]
    state = models["decoder"].make_state()
    for time in range(frames.shape[1]):
        if time == 5:
            state.write_state("memory", normal(1, transducer.WIDTH))
        given = models["decoder"].predict({"token": time}, state) | {"frame": frames[:, time] + 0}
        logits[2 + 2 * time] = models["joint"].predict(given)["logits"]
    kept = recorder.finish()
    joints = [call for call in kept.calls if call.part == "joint"]
    assert [set(call.links) for call in joints] == [{"frame", "prediction"}] * min(most, 12)
    expected = np.concatenate([logits[call.number].ravel() for call in joints])
    with torch.no_grad():
        assert np.array_equal(Replay(parts, None).outputs(kept)["joint.logits"], expected)
    assert quantlab.load(folder / "decoder.mlpackage").states == models["decoder"].states
