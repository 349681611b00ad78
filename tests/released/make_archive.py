"""Make `format-1.tar.xz`: runs, a sweep and packages as the released commit stored them.

    git worktree add ../released be6766e
    PYTHONPATH=../released:tests python tests/released/make_archive.py

The archive must never be made again by later code. A new release gets an archive of its own.
"""

import hashlib
import json
import lzma
import os
import subprocess
import sys
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import transformers
from encoder_models import SIZES, WORDS, save_ctc, save_encoder, save_vision
from language_models import CONFIGS, LENGTH, byte_tokenizer, random_text
from PIL import Image
from run_files import write_recipe
from whisper_models import save_speech

import quantlab

ARCHIVE = Path(__file__).resolve().with_name("format-1.tar.xz")
SEARCH = {"budget": {"bits_per_weight": 8}, "trials": 2, "schemes": ["int4-b16", "int8"]}
TEXT = {
    "calibration": {"data": "calibration.txt", "samples": 4},
    "evaluate": {"data": "test.txt", "samples": 3},
}


def searched(model, data, **keys):
    data = {"calibration": {"data": data, "samples": 3}, "evaluate": {"data": data, "samples": 3}}
    return {"model": model, **data, "quantize": {"method": "gptq"}, "search": SEARCH, **keys}


RECIPES = {
    "search": {
        "model": "llama",
        "convert": {"length": LENGTH},
        **TEXT,
        "quantize": {"method": "best"},
        "search": {"budget": {"bits_per_weight": 6}, "trials": 3},
        "baselines": ["int8"],
    },
    "sweep": {
        "model": "float.mlpackage",
        "tokenizer": "llama",
        **TEXT,
        "quantize": {"scheme": "int4-b32"},
        "sweep": {"quantize.method": ["rtn", "gptq"]},
    },
    "ios17": {"model": "llama", "convert": {"length": LENGTH}, "target": {"os": "ios17"}},
    "image": searched("vit", "photos"),
    "embedding": searched("bert", "pairs.csv", task="embedding"),
    "speech": searched("ctc", "audio"),
}


def save_inputs():
    transformers.set_seed(0)
    config = CONFIGS["llama"]()
    config.num_hidden_layers = 1
    transformers.AutoModelForCausalLM.from_config(config).half().save_pretrained("llama")
    byte_tokenizer().save_pretrained("llama")
    Path("calibration.txt").write_text(random_text(1, 8))
    Path("test.txt").write_text(random_text(2, 3))
    generator = np.random.default_rng(0)
    save_vision(Path("vit"), "vit", ["cat", "dog"], **SIZES, patch_size=8, image_size=32)
    for index, label in enumerate(["cat", "dog"] * 3):
        Path("photos", label).mkdir(parents=True, exist_ok=True)
        pixels = generator.integers(256, size=(4, 4, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(f"photos/{label}/{index}.png")
    save_encoder(Path("bert"))
    pairs = [[" ".join(generator.choice(WORDS, 6)) for _ in "ab"] for _ in range(8)]
    Path("pairs.csv").write_text("".join(f"{a},{b},{i % 5}\n" for i, (a, b) in enumerate(pairs)))
    save_ctc(Path("ctc"))
    save_speech(Path("audio"), 0, [0.2] * 5)


def remove_paths(root):
    """Make the resolved recipes' paths relative. A sweep's cell records its recipe's digest."""
    for recipe in root.glob("runs/**/recipe.yaml"):
        text = recipe.read_text().replace(str(root), os.path.relpath(root, recipe.parent))
        recipe.write_text(text)
        if (mark := recipe.with_name(".finished.json")).exists():
            digest = hashlib.sha256(text.encode()).hexdigest()
            mark.write_text(json.dumps(json.loads(mark.read_text()) | {"recipe": digest}))
    for file in (*root.glob("runs/**/report.html"), *root.glob("runs/**/results.csv")):
        file.write_bytes(file.read_bytes().replace(f"{root}/".encode(), b""))


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as cache:
        root, os.environ["QUANTLAB_CACHE"] = Path(scratch).resolve(), cache
        os.environ["PYTHONPATH"] = str(Path(quantlab.__file__).resolve().parents[1])
        with chdir(root):
            save_inputs()
            for command in (
                f"convert llama --length {LENGTH} --out float.mlpackage",
                "quantize float.mlpackage --scheme int8 --out int8.mlpackage",
            ):
                subprocess.run([sys.executable, "-m", "quantlab", *command.split()], check=True)
            for name, recipe in RECIPES.items():
                quantlab.run(write_recipe(Path(f"{name}.yaml"), **recipe))
            remove_paths(root)
            with tarfile.open(ARCHIVE, "w:xz", preset=9) as archive:
                for path in sorted(Path().iterdir()):
                    archive.add(path, filter=anonymous)
        assert scratch.encode() not in lzma.decompress(ARCHIVE.read_bytes())


if __name__ == "__main__":
    main()
