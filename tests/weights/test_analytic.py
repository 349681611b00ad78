"""Tables that a formula made are told from weights, whatever their names."""

import json

import numpy as np
import pytest
import torch
from builders import build, decoded_by_coremltools, mb, normal
from run_files import read_csv, write_recipe
from scipy import fft, linalg, signal
from transformers.audio_utils import mel_filter_bank

from quantlab.weights.sites.analytic import analytic_kind

RANDOM = np.random.default_rng(0)


def stft(size, window):
    basis = np.fft.rfft(np.eye(size), axis=0) * window
    return np.concatenate([basis.real, basis.imag])


def positions(length, width):
    angles = np.outer(np.arange(length), 1e4 ** -np.linspace(0, 1, width // 2))
    return np.stack([np.sin(angles), np.cos(angles)], axis=2).reshape(length, width)


def mel(bins, bands, **options):
    return mel_filter_bank(bins, bands, 0, 8000, 16000, **options)


def constant_q():
    kernels = np.zeros((36, 2048))
    for row, radians in zip(kernels, np.geomspace(0.06, 2, 36), strict=True):
        taps = int(100 / radians)
        row[(2048 - taps) // 2 :][:taps] = np.hanning(taps) * np.cos(radians * np.arange(taps))
    return kernels


def rounded(values, levels):
    scale = np.abs(values).max(axis=-1, keepdims=True).clip(1e-9) / levels
    return np.rint(values / scale) * scale


DCT8 = fft.dct(np.eye(8), norm="ortho", axis=0)
FIXED = {
    "dft": stft(64, 1),
    "stft": stft(400, np.hanning(400))[:, None],
    "stft, transposed": stft(256, np.hamming(256)).T,
    "stft, padded": stft(512, np.pad(np.ones(200), 156)),
    "stft, in two planes": stft(128, np.blackman(128)).reshape(2, 65, 128),
    "stft, long": stft(2048, np.hanning(2048))[:1025],
    "stft, in int8": rounded(stft(256, np.hanning(256)), 127),
    "inverse stft": np.linalg.pinv(stft(128, 1)).T * np.hanning(128),
    "dct": fft.dct(np.eye(64), norm="ortho"),
    "mfcc": fft.dct(np.eye(128), norm="ortho")[:, :20],
    "dct of images": np.kron(DCT8, DCT8).reshape(64, 1, 8, 8),
    "constant q": constant_q(),
    "positions": positions(300, 64),
    "short positions": positions(32, 128),
    "positions with padding": positions(128, 32) * (np.arange(128) > 0)[:, None],
    "positions in bfloat16": torch.tensor(positions(512, 64)).bfloat16().double().numpy(),
    "mel": mel(257, 40),
    "mel, slaney": mel(201, 80, norm="slaney", mel_scale="slaney").T,
    "gaussians": np.exp(-np.square(np.arange(200) - np.arange(0, 200, 5)[:, None]) / 50),
    "identity": np.eye(64),
    "permutation": RANDOM.permutation(np.eye(80)),
    "half turn": np.kron([[0, -1], [1, 0]], np.eye(32)),
    "unfold": np.eye(72).reshape(72, 8, 3, 3),
    "pooling": np.kron(np.eye(32), np.full(4, 0.25)),
    "membership": RANDOM.random((64, 64)) < 0.2,
    "running sum": np.tri(64),
    "hadamard": linalg.hadamard(128) / 128**0.5,
    "blur": np.tile(np.outer([1, 2, 1], [1, 2, 1]) / 16, (256, 1, 1, 1)),
}

NOISE = RANDOM.standard_normal((96, 128))
LEARNED = {
    "normal": NOISE,
    "positive": np.abs(NOISE),
    "zero": 0 * NOISE,
    "constant": np.ones((96, 128)),
    "ramp": np.arange(NOISE.size).reshape(NOISE.shape) / NOISE.size,
    "low rank": NOISE[:, :1] @ NOISE[:1],
    "orthogonal": np.linalg.qr(NOISE.T)[0],
    "binary": np.sign(NOISE),
    "ternary": np.rint(NOISE.clip(-1, 1)),
    "on a grid": rounded(NOISE, 7),
    "pruned": NOISE * (np.abs(NOISE) > 1),
    "outliers": NOISE * (np.abs(NOISE) > 2.7),
    "pruned and positive": NOISE * (NOISE > 1.5),
    "smooth": NOISE.cumsum(axis=0),
    "interpolated": signal.resample(NOISE[:12], 300),
    "tuned stft": stft(256, np.hanning(256)) + 0.02 * RANDOM.standard_normal((258, 256)),
    "tuned mel": mel(257, 40) + 0.01 * RANDOM.standard_normal((257, 40)),
    "near identity": np.eye(96) + 0.01 * NOISE[:, :96],
    "a few sinusoids among weights": np.concatenate([stft(128, 1)[:40], NOISE]),
    "depthwise": RANDOM.standard_normal((256, 1, 3, 3)),
    "not finite": np.where(NOISE > 2, np.inf, NOISE),
}


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("name", [*FIXED, *LEARNED])
def test_values_tell_a_table_from_a_weight(name, dtype):
    values = (FIXED | LEARNED)[name].astype(dtype)
    assert (analytic_kind(values, values.shape[1] == 1) is not None) == (name in FIXED)


@pytest.fixture(scope="module")
def front_end(tmp_path_factory):
    def body(audio):
        weights = {"w0": FIXED["stft"][:201], "w1": mel(201, 32), "w2": normal(96, 32)}
        w0, w1, w2 = (mb.const(val=np.float16(v), name=n) for n, v in weights.items())
        power = mb.square(x=mb.conv(x=audio, weight=w0, strides=[160]))
        return mb.linear(x=mb.matmul(x=power, y=w1, transpose_x=True), weight=w2)

    path = tmp_path_factory.mktemp("front") / "m.mlpackage"
    return build(path, body, [((1, 1, 1200), "fp16")])


@pytest.mark.parametrize("flag", ["--protect", "--no-protect"])
def test_quantize_leaves_tables_exact_and_says_why(flag, front_end, cli, tmp_path):
    out = tmp_path / "q.mlpackage"
    status, _, errors = cli("quantize", front_end, "--scheme", "int4", "--out", out, flag)
    before, after = decoded_by_coremltools(front_end), decoded_by_coremltools(out)
    exact = {name for name in before if np.array_equal(before[name], after[name])}
    assert (status, exact) == (0, {"w0", "w1"} if flag == "--protect" else set())
    assert ("'w0' will be left alone: it is a Fourier basis" in errors) == bool(exact)
    report = json.loads(cli("inspect", out, "--json")[1])
    assert report["weights"][0]["roles"] == ["table", "conv"]
    assert any("fixed table" in warning for warning in report["warnings"]) == (not exact)


@pytest.mark.slow
@pytest.mark.parametrize("selector", [{"role": "conv"}, {"name": "w0"}])
def test_a_rule_quantizes_a_table_with_a_warning(selector, front_end, cli, tmp_path):
    rules = [selector | {"scheme": "int8"}]
    recipe = write_recipe(tmp_path / "r.yaml", model=front_end, quantize={"rules": rules})
    status, _, errors = cli("run", recipe, "--out", tmp_path / "run")
    assert status == 0, errors
    assert "'w0' gets int8, though it is a Fourier basis" in errors
    layers = read_csv(tmp_path / "run/layers.csv", "name")
    assert [layers[name]["scheme"] for name in ("w0", "w1", "w2")] == ["int8", "fp16", "int8"]
    assert "filter bank" in layers["w1"]["note"]
