"""The swift-transformers layout, called as that library calls it."""

import json
import shutil

import numpy as np
import pytest
import torch
from builders import reload_with_coremltools
from language_models import LENGTH, VOCABULARY, load_source, save_model, windows_of
from run_files import write_recipe
from swift_callers import SwiftTransformers

import quantlab
from quantlab.mil.read import read_package
from quantlab.models.convert import open_model
from quantlab.support.errors import InputError, recorded_warnings
from quantlab.tasks.tokenizer import tokenizer_name

pytestmark = pytest.mark.slow

LAYOUT = {"layout": "swift-transformers", "length": LENGTH}
FLAGS = "--layout", "swift-transformers", "--length", LENGTH
TOKENS = np.random.default_rng(7).integers(VOCABULARY, size=LENGTH).tolist()


@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt2"])
def test_a_prompt_and_then_single_tokens_match_the_source(family, llama, tmp_path):
    folder = llama if family == "llama" else save_model(tmp_path, family)
    with recorded_warnings() as warnings:
        package = open_model(str(folder), **LAYOUT)
    assert not warnings
    source, model = load_source(folder), quantlab.load(package.path, precision="fp16")
    with torch.no_grad():
        expected = source(torch.tensor([TOKENS])).logits[0].log_softmax(-1)
        written = source.generate(torch.tensor([TOKENS[:9]]), max_new_tokens=4, do_sample=False)
    for prompt_length in (1, 21, LENGTH):
        logits = SwiftTransformers(model).logits(TOKENS, prompt_length)
        divergence = expected.exp() * (expected - torch.tensor(logits).log_softmax(-1))
        assert divergence.sum(-1).max() < 2e-4
    exact = SwiftTransformers(quantlab.load(package.path))
    assert exact.generate(TOKENS[:9], 4) == written[0, 9:].tolist()


def test_the_description_is_what_the_library_reads(llama):
    package = open_model(str(llama), **LAYOUT)
    description = package.spec.description
    arrays = {f.name: f.type.multiArrayType for f in (*description.input, *description.output)}
    ranges = {
        name: [(r.lowerBound, r.upperBound) for r in arrays[name].shapeRange.sizeRanges]
        for name in ("inputIds", "causalMask")
    }
    assert ranges == {
        "inputIds": [(1, 1), (1, LENGTH)],
        "causalMask": [(1, 1), (1, 1), (1, 1), (2, LENGTH + 1)],
    }
    types = {name: array.ArrayDataType.Name(array.dataType) for name, array in arrays.items()}
    assert types == {"inputIds": "INT32", "causalMask": "FLOAT16", "logits": "FLOAT16"}
    assert [state.name for state in description.state] == ["keyCache", "valueCache"]
    assert package.metadata["co.huggingface.exporters.name"] == llama.name
    assert "main" in reload_with_coremltools(package.path).functions
    # No length passes through a type that cannot count to the end of a long context.
    (function,) = package.functions
    makers = {function.producers[op.argument("x")].type for op in function.ops if is_cast(op)}
    assert makers.isdisjoint({"shape", "slice_by_size", "sub"})

    caller = SwiftTransformers(quantlab.load(package.path))
    caller.prefill(TOKENS)
    with pytest.raises(InputError, match="causalMask"):
        caller.extend(0)


def is_cast(op):
    return op.type == "cast" and op.argument("x") != "inputIds"


def test_the_tokenizer_goes_wherever_the_package_does(llama, cli, tmp_path):
    status, printed, _ = cli("convert", llama, *FLAGS, "--out", tmp_path / "my float")
    package = tmp_path / "my float/model.mlpackage"
    assert status == 0
    assert f"xcrun coremlcompiler compile '{package}' '{package.parent}'" in printed
    assert cli("quantize", package, "--scheme", "int8", "--out", tmp_path / "a/b.mlpackage")[0] == 0
    for folder in (package.parent, tmp_path / "a"):
        for name in ("tokenizer.json", "tokenizer_config.json", "config.json"):
            assert (folder / name).read_bytes() == (llama / name).read_bytes()
    moved = (tmp_path / "a").rename(tmp_path / "moved")
    small = read_package(moved / "b.mlpackage")
    assert small.metadata["co.huggingface.exporters.name"] == llama.name
    assert tokenizer_name(small, None) == str(moved)
    (moved / "tokenizer_config.json").write_text("{}")
    assert tokenizer_name(small, None) == str(llama)


def test_only_a_packages_own_files_are_replaced(llama, cli, tmp_path):
    (mine := tmp_path / "config.json").write_text("mine")
    status, _, errors = cli("convert", llama, *FLAGS, "--out", tmp_path / "a.mlpackage", "--force")
    assert (status, mine.read_text(), list(tmp_path.iterdir())) == (2, "mine", [mine])
    assert f"{mine} is another file" in errors

    # A package whose source had a chat template, which the one that replaces it lacks.
    convert, out = ("convert", llama, *FLAGS, "--out"), tmp_path / "out"
    template = llama / "chat_template.jinja"
    template.write_text("{{ messages }}")
    try:
        assert cli(*convert, out)[0] == 0
    finally:
        template.unlink()
    assert (out / template.name).read_text() == "{{ messages }}"
    assert "already exists" in cli(*convert, out)[2]
    shutil.copytree(out / "model.mlpackage", out / "other.mlpackage")
    assert "is another file" in cli(*convert, out, "--force")[2]
    shutil.rmtree(out / "other.mlpackage")
    assert cli(*convert, out, "--force")[0] == 0
    assert not (out / template.name).exists()
    assert json.loads((out / "config.json").read_text())["model_type"] == "llama"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (LAYOUT | {"os": 17}, "needs iOS 18"),
        (LAYOUT | {"length": 2}, "use 3 or more"),
        ({"layout": "whisperkit"}, "is for Whisper"),
        ({"layout": "swift_transformers"}, "did you mean 'swift-transformers'"),
    ],
)
def test_what_the_library_could_not_load_is_refused(options, message, llama):
    with pytest.raises(InputError, match=message):
        open_model(str(llama), **options)


@pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")
def test_one_recipe_searches_it_as_it_does_the_prefill_layout(llama, texts, tmp_path):
    def run(layout):
        recipe = write_recipe(
            tmp_path / f"{layout}.yaml",
            model=llama,
            convert={"layout": layout, "length": LENGTH},
            calibration={"data": texts / "calibration.txt", "samples": 8, "context": 24},
            quantize={"method": "gptq"},
            search={"budget": {"bits_per_weight": 7}, "trials": 1, "schemes": ["int4", "int8"]},
            evaluate={"data": texts / "test.txt", "samples": 3},
        )
        return quantlab.run(recipe, tmp_path / layout)

    prefill, swift = run("prefill"), run("swift-transformers")
    assert len(swift.warnings) <= len(prefill.warnings), swift.warnings
    for variant, key, room in (("float", "perplexity", 1e-3), ("quantized", "kl", 0.3)):
        assert swift.rows[variant][key] == pytest.approx(prefill.rows[variant][key], rel=room)
    assert (swift.folder / "tokenizer.json").exists()

    # The score is that of the written package under the library's calls.
    window = windows_of((texts / "test.txt").read_text())[0]
    logits = SwiftTransformers(quantlab.load(swift.package)).logits(window[:-1].tolist(), 20)
    scored = next(sample for sample in swift.samples if sample["variant"] == "quantized")
    loss = torch.nn.functional.cross_entropy(torch.tensor(logits), window[1:]).item()
    assert loss == pytest.approx(scored["nll"], rel=1e-3)
