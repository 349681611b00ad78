"""Tiny models and data under the names that the docs use."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import soundfile
import torch
from builders import build, mb, normal
from encoder_models import SIZES, WORDS, save_encoder, save_vision
from language_models import LENGTH, random_text
from mil_printer import Printer
from PIL import Image
from run_files import write_recipe
from transducer import save_speech, save_transducer
from whisper_models import RATE, save_whisper

import quantlab
from quantlab.mil.read import read_package

LANGUAGE_MODELS = ("HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2")
BASE = {
    "model": LANGUAGE_MODELS[0],
    "calibration": {"data": "wikitext2-valid"},
    "evaluate": {"data": "wikitext2-test"},
}
"""What a fragment of a recipe is laid over."""

LIMITS = {"samples": 2, "trials": 2, "context": 16, "length": LENGTH, "probes": 2}


def shrunk(recipe, hub):
    """The recipe with little work to do, and a stand-in for each model of the hub."""
    recipe = copy.deepcopy(recipe)
    for key in ("model", "tokenizer"):
        for name, folder in hub.items():
            if str(recipe.get(key)).endswith(name):
                recipe[key] = str(folder)
    if recipe["model"] == str(hub[LANGUAGE_MODELS[0]]):
        recipe["convert"] = {"length": LENGTH} | (recipe.get("convert") or {})
    for name in ("convert", "calibration", "search", "evaluate"):
        if section := recipe.get(name):
            defaults = {"convert": (), "search": ("samples", "trials")}.get(name, ("samples",))
            for key in LIMITS.keys() & {*section, *defaults}:
                section[key] = min(section.get(key, LIMITS[key]), LIMITS[key])
    budget = (recipe.get("search") or {}).get("budget") or {}
    if budget.get("bits_per_weight"):
        # Biases weigh more in a tiny model, and one layer that a rule fixes is half of it.
        budget["bits_per_weight"] += 5 if recipe.get("quantize", {}).get("rules") else 1.5
    return recipe


def save_hub(folder, llama):
    """Each model's folder by its id."""
    embedder = save_encoder(folder / "embedder")
    stages = {"": "Transformer", "pooling": "Pooling"}
    modules = [{"path": p, "type": f"sentence_transformers.models.{t}"} for p, t in stages.items()]
    (embedder / "modules.json").write_text(json.dumps(modules))
    (embedder / "pooling").mkdir()
    (embedder / "pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    vision = save_vision(folder / "vision", **SIZES, patch_size=8, image_size=32)
    return dict.fromkeys(LANGUAGE_MODELS, llama) | {
        "openai/whisper-tiny": save_whisper(folder / "whisper"),
        "sentence-transformers/all-MiniLM-L6-v2": embedder,
        "facebook/dinov2-small": vision,
        "microsoft/resnet-50": vision,
    }


def save_named_sets(folder):
    generator = np.random.default_rng(0)
    for seed, split in enumerate(("valid", "test")):
        _write(folder / f"wikitext2/wiki.{split}.raw", random_text(seed, 8))
    for split in ("dev", "test"):
        rows = [f"{_sentence(generator)},{_sentence(generator)},{i % 5}\n" for i in range(12)]
        _write(folder / f"stsb/stsb-en-{split}.csv", "".join(rows))
    for speaker, count in {84: 4, 174: 2}.items():
        chapter = folder / f"librispeech/dev-clean/{speaker}/1"
        names = [f"{speaker}-1-{index:04}" for index in range(count)]
        _write(chapter / f"{speaker}-1.trans.txt", "".join(f"{n} SOME WORDS\n" for n in names))
        for name in names:
            soundfile.write(chapter / f"{name}.flac", generator.uniform(-0.3, 0.3, RATE // 2), RATE)
    return folder


def furnish(folder, hub, package):
    """Put in the working folder, `folder`, what examples take to be there."""
    generator = np.random.default_rng(1)
    for name, model in hub.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).symlink_to(model)
    _write(folder / "text.txt", random_text(3, 4))
    _write(folder / "pairs.tsv", "")
    for name in ("photos/cat", "photos/dog", "calibration"):
        (folder / name).mkdir(parents=True)
    for index, label in enumerate(["cat", "dog"] * 2):
        pixels = generator.integers(256, size=(40, 40, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"photos/{label}/{index}.png")

    save_transducer(folder / "asr")
    for name, seeds in {"train": range(8), "test": range(50, 52)}.items():
        save_speech(folder / f"speech/{name}.csv", seeds)

    search = {"budget": {"bits_per_weight": 6}}
    for name in ("my.yaml", "recipe.yaml"):
        write_recipe(folder / name, **BASE, search=search)
    quantlab.run("my.yaml", "runs/a")
    rounded = quantlab.run("my.yaml", "runs/b", overrides={"search": None})
    for name, source in {"model": package, "float": package, "small": rounded.package}.items():
        shutil.copytree(source, folder / f"{name}.mlpackage")

    def body(x):
        return mb.linear(x=x, weight=mb.const(val=normal(128, 64), name="weight"))

    build(folder / "my_model.mlpackage", body, [((1, 64), "fp16")], os=18)
    write_recipe(folder / "plain.yaml", model="my_model.mlpackage")
    spec = read_package(quantlab.run("plain.yaml", "plain").package).spec
    _write(folder / "embedder.mil", Printer("1.3").program(spec.mlProgram))


class Tower(torch.nn.Linear):
    def forward(self, patches, grid_thw):
        return super().forward(patches[: int(grid_thw.prod())])


def variables():
    """What Python examples use without defining it."""
    return {
        "__file__": "example.py",
        "quantlab": quantlab,
        "numpy": np,
        "Tensor": torch.Tensor,
        "tokens": np.zeros((1, LENGTH), int),
        "audio": np.zeros(4),
        "state": np.zeros(4),
        "module": torch.nn.Linear(8, 8),
        "example": torch.ones(1, 8),
        "tower": Tower(8, 8),
        "patches": torch.ones(4, 8),
        "grid": torch.tensor([[1, 2, 2]]),
    }


def _sentence(generator):
    return " ".join(generator.choice(WORDS, 6))


def _write(path: Path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
