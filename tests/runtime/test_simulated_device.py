"""Whole runs on a simulated GPU, against the same runs on the CPU."""

import numpy as np
import pytest
import torch
import whisper_models
from builders import build, mb, normal
from encoder_models import SIZES, WORDS, save_ctc, save_encoder, save_vision
from method_inputs import on_grid, pruned
from PIL import Image
from run_files import write_recipe
from simulated_device import DEVICE, DeviceFaultError, simulated_device
from torch.nn.attention import SDPBackend, sdpa_kernel

import quantlab

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")]

SEARCH = {"budget": {"bits_per_weight": 7}, "trials": 2, "samples": 1, "schemes": ["lut3", "int8"]}
MIXED = [{"role": "mlp", "scheme": "lut3-g16"}, {"role": "embedding", "scheme": "uint4-b16-float"}]


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x.double(),
        lambda x: x + torch.ones(2),
        lambda x: torch.cat([x, torch.ones(1, 2, 2)]),
        lambda x: torch.ones(3)[x.long()],
        lambda x: x.numpy(),
        lambda x: x[1:].baddbmm_(x[:1], x[:1]),
        lambda x: x.baddbmm_(x[..., :0], x[:, :0]),
        lambda x: x.normal_(generator=torch.Generator()),
    ],
)
def test_the_device_refuses_what_a_real_one_would(fault):
    with simulated_device():
        x = torch.ones(2, 2, 2, device=DEVICE)
        assert (x * torch.tensor(3.0))[torch.tensor([0])].sum().item() == 12
        with pytest.raises(DeviceFaultError):
            fault(x)


@pytest.fixture
def compare(tmp_path, monkeypatch):
    monkeypatch.setattr("quantlab.fitting.methods.distill._FEWEST_STEPS", 2)
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)  # No bfloat16, as on the device.
    # A last bit can decide a code, so the CPU multiplies in the same order as the device.
    monkeypatch.setattr("quantlab.runtime.executor._LARGEST_TRANSPOSED", 0)
    monkeypatch.setattr(torch.Tensor, "is_mps", True, raising=False)

    def call(model, data, metric, **keys):
        samples = {"calibration": {"data": data, "samples": 2}}
        samples["evaluate"] = {"data": data, "samples": 2}
        recipe = write_recipe(tmp_path / "recipe.yaml", model=model, **samples, **keys)
        with sdpa_kernel(SDPBackend.MATH):
            plain = quantlab.run(recipe, tmp_path / "cpu", overrides={"device": "cpu"})
        expected = plain.rows["quantized"]
        with simulated_device():
            found = quantlab.run(recipe, tmp_path / "device", overrides={"device": "mps"}).rows[
                "quantized"
            ]
        assert found["backend"] == "quantlab-torch-meta"
        assert found[metric] == pytest.approx(expected[metric], rel=1e-3)

    return call


@pytest.mark.parametrize(
    "keys",
    [
        {"quantize": {"scheme": "int4-b16"}, "precision": "fp16"},
        {"quantize": {"scheme": "int4-b16", "method": "gptq", "rules": MIXED}},
        {"quantize": {"scheme": "int4-b16", "method": "best", "rules": MIXED}},
        {"search": SEARCH},
    ],
    ids=["rtn", "gptq", "best", "search"],
)
def test_a_language_model(compare, llama_package, texts, keys):
    compare(llama_package, texts / "calibration.txt", "kl", **keys)


def _cached(folder, request):
    data, convert = (
        request.getfixturevalue("texts") / "test.txt",
        {"layout": "stateful", "length": 8},
    )
    return request.getfixturevalue("llama"), data, "kl", {"convert": convert}


def _tensors(folder, request):
    def body(x):
        for weight in (pruned(normal(64, 64), 0.5), np.float16(on_grid((64, 64)))):
            x = mb.linear(x=x, weight=weight)
        return x

    for seed in range(3):
        np.savez(folder / f"{seed}.npz", x=normal(96, 64, seed=seed))
    model = build(folder.parent / "m.mlpackage", body, [((96, 64), "fp16")])
    return model, folder, "sqnr_db", {"quantize": {"scheme": "uint4-b32-float", "method": "best"}}


def _image(folder, request):
    generator, labels = np.random.default_rng(0), ["cat", "dog"]
    for index, label in enumerate(labels * 2):
        (folder / label).mkdir(exist_ok=True)
        pixels = generator.integers(256, size=(4, 4, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / label / f"{index}.png")
    sizes = SIZES | {"patch_size": 8, "image_size": 32, "initializer_range": 0.2}
    model = save_vision(folder.parent / "vit", "vit", labels, **sizes)
    return model, folder, "kl", {}


def _embedding(folder, request):
    rows = [
        f"{' '.join(WORDS[i : i + 6])},{' '.join(WORDS[2 * i :][:4])},{i % 5}\n" for i in range(8)
    ]
    (folder / "pairs.csv").write_text("".join(rows))
    return save_encoder(folder / "bert"), folder / "pairs.csv", "cosine", {"task": "embedding"}


def _ctc(folder, request):
    audio = whisper_models.save_speech(folder / "audio", 0, [0.2] * 3)
    return save_ctc(folder / "ctc"), audio, "kl", {}


def _whisper(folder, request):
    for name, size in {"LENGTH": 8, "LAYERS": 1}.items():
        request.getfixturevalue("monkeypatch").setattr(whisper_models, name, size)
    audio = whisper_models.save_speech(folder / "audio", 0, [0.4] * 2)
    return whisper_models.save_whisper(folder), audio, "kl", {}


@pytest.mark.parametrize("make", [_cached, _tensors, _image, _embedding, _ctc, _whisper])
def test_each_task_takes_gradients_calibrates_distills_and_scores(compare, make, request, tmp_path):
    (folder := tmp_path / "inputs").mkdir()
    model, data, metric, keys = make(folder, request)
    # Few weights, as each column of GPTQ takes many simulated ops.
    few = {"scheme": "fp16", "method": "best", "rules": [{"role": "mlp", "scheme": "int4-b16"}]}
    compare(model, data, metric, **{"quantize": few} | keys)
