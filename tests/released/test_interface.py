"""A program written against the released commit: every documented function, flag and recipe key.

It imports nothing of quantlab's but the public API. Add to it with each release; remove nothing.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from run_files import read_csv, write_recipe

import quantlab

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning"),
    pytest.mark.usefixtures("stored"),
]

TEXT = {"data": "calibration.txt", "samples": 2, "context": 16}
BASE = {"model": "float.mlpackage", "tokenizer": "llama", "calibration": TEXT}
HUB = {"data": "corpus", "split": "train", "config": "default", "column": "text", "rows": 2}

EVERY_KEY = {
    "version": 1,
    "model": "llama",
    "function": "main",
    "task": "causal-lm",
    "tokenizer": "llama",
    "interface": {"tokens": "input_ids", "logits": "logits"}
    | {"positions": [], "lengths": [], "masks": {}, "caches": {}},
    "convert": {"layout": "prefill", "length": 32},
    "target": {"os": "ios18", "compute": "gpu"},
    "calibration": TEXT,
    "quantize": {
        "scheme": "int4-b32",
        "method": ["awq", "fisher", "tied", "upstream", "gptq", "distill"],
        "negative_scales": False,
        "rules": [
            {"role": "embedding", "scheme": "int8"},
            {"name": "*mlp*", "schemes": ["int4-b32", "uint8"], "tie": True},
        ],
    },
    "search": {
        "budget": {"bits_per_weight": 8},
        "trials": 2,
        "schemes": ["lut4-g16", "int8"],
        "samples": 2,
        "sampler": "random",
        "space": "sites",
        "pruning": False,
        "probes": False,
        "storage": "sqlite:///shared.db",
        "study": "mine",
        "heartbeat": 5,
    },
    "evaluate": {"data": "test.txt", "samples": 2, "context": 16},
    "baselines": ["uint4-sym", {"scheme": "fp16"}, {"method": "rtn"}],
    "precision": "fp16",
    "device": "cpu",
    "backend": "torch",
    "trust_remote_code": False,
    "seed": 1,
}
SPEECH = {"model": "ctc", "language": "en", "quantize": {"method": "gptq"}} | {
    "calibration": {"data": "audio/metadata.csv", "columns": {"audio": "file_name"}, "samples": 2}
}
OTHER_KEYS = [
    *(
        BASE | {"search": search}
        for search in (
            {"budget": {"megabytes": 0.05}, "sampler": "gp"},
            {"budget": {"kl": 0.1}, "sampler": "nsga2"},
            {"budget": {"perplexity": 500}, "sampler": "tpe", "space": "knobs"},
            {"budget": {"perplexity_ratio": 1.1}},
            {"pareto": True, "point": 0},
            {"pareto": {"bits_per_weight": [5, 8]}},
            {"pareto": {"megabytes": [0.03, 0.05]}},
        )
    ),
    SPEECH | {"search": {"budget": {"wer": 200}}},
    SPEECH | {"search": {"budget": {"wer_change": 50}}},
    BASE | {"evaluate": HUB | {"streaming": True}, "backend": "coreml"},
    BASE | {"quantize": {"method": "best"}, "sweep": {"seed": [0, 1]}},
    {
        "model": {"a": "float.mlpackage", "b": "int8.mlpackage"},
        "quantize": {"rules": [{"part": "a", "scheme": "lut6"}]},
    },
]

COMMANDS = [
    "--version",
    "schema",
    "cache",
    "run ios17.yaml --set target.os=ios18 --out mine --force --trust-remote-code",
    "run ios17.yaml --out other --dry-run",
    "convert llama --layout prefill --length 32 --task causal-lm --os ios18 --out float.mlpackage "
    "--force --trust-remote-code",
    "quantize float.mlpackage --scheme uint4-b32 --os ios18 --out int8.mlpackage --force "
    "--trust-remote-code",
    "eval int8.mlpackage --data test.txt --reference float.mlpackage --tokenizer llama --samples 2 "
    "--context 16 --task causal-lm --function main --precision fp16 --device cpu --backend torch "
    "--json --trust-remote-code",
    "eval float.mlpackage --tokenizer llama --data corpus --split train --config default "
    "--column text --rows 2 --streaming",
    "eval ctc --data audio/metadata.csv --columns audio=file_name --language en --samples 1",
    "inspect int8.mlpackage --json",
    "inspect int8.mlpackage --recipe",
    "rebuild dump.mil --float --out float.mlpackage --force",
    "report runs/search runs/sweep --out both.html --force",
    "verify runs/ios17 --json",
]
DUMP = """program(1.3) {
    func main<ios18>(tensor<fp16, [1, 64]> x) {
        tensor<fp16, [64, 64]> w = const()[name = string("w"), val = tensor<fp16, [64, 64]>(
            BLOBFILE(path = string("@model_path/weights/weight.bin"), offset = uint64(64)))];
        tensor<fp16, [1, 64]> y = linear(weight = w, x = x)[name = string("y")];
    } -> (y);
}"""


@pytest.fixture
def corpus():
    """A local repository in the layout of the hub's data sets."""
    import pyarrow.parquet

    Path("corpus/data").mkdir(parents=True)
    table = pyarrow.table({"text": [Path("test.txt").read_text()] * 3})
    pyarrow.parquet.write_table(table, "corpus/data/train-00000-of-00001.parquet")


def test_a_recipe_with_every_key_that_fits_one_run():
    result = quantlab.run(write_recipe(Path("all.yaml"), **EVERY_KEY))
    assert (result.folder, result.package) == (Path("runs/all"), Path("runs/all/model.mlpackage"))
    assert {"float", "quantized", "winner", "uint4-sym", "fp16", "rtn"} <= result.rows.keys()
    row = result.rows["quantized"]
    assert row["bits_per_weight"] <= 8
    assert row["kl_low"] <= row["kl"] <= row["kl_high"]
    assert len(result.samples) == len(read_csv(result.folder / "samples.csv"))
    assert all(isinstance(warning, str) for warning in result.warnings)


@pytest.mark.parametrize("recipe", OTHER_KEYS, ids=range(len(OTHER_KEYS)))
def test_the_other_keys_pass_a_dry_run(cli, corpus, recipe):
    status, output, errors = cli("run", write_recipe(Path("r.yaml"), **recipe), "--dry-run")
    assert (status, "Nothing was written" in output) == (0, True), errors


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.split()[0])
def test_a_command_takes_its_flags(cli, corpus, command):
    Path("dump.mil").write_text(DUMP)
    status, output, errors = cli(*command.split())
    assert (status, bool(output)) == (0, True), errors
    if "--json" in command:
        assert isinstance(json.loads(output), dict)


def test_the_commands_that_need_a_mac_or_clear_the_cache(cli, monkeypatch):
    monkeypatch.setenv("QUANTLAB_CACHE", str(Path("cache").absolute()))
    assert cli("cache", "clear")[0] == 0
    flags = "--data test.txt --tokenizer llama --backend coreml --compute ane"
    status, _, errors = cli("eval", "int8.mlpackage", *flags.split())
    assert status == 0 or "macOS" in errors


def test_a_method_of_ones_own():
    def halve(layer: quantlab.Layer):
        assert layer.name
        assert layer.hessian.shape[-1] == layer.weight.shape[1]
        assert layer.importance.shape == layer.rounded(layer.weight).shape == layer.rounded().shape
        return layer.with_weight(layer.weight / 2)

    def encode(layer):
        rows, codes = len(layer.weight), torch.ones_like(layer.weight)
        if layer.scheme == "lut2":
            return layer.with_codes(codes, tables=[[0, 0.01, 0.02, 0.03]])
        return layer.with_codes(codes, scale=torch.ones(rows, 1), zero_point=torch.ones(rows, 1))

    rules = [{"role": "mlp", "scheme": "lut2"}]
    overrides = {"quantize": {"scheme": "uint8", "method": ["halve", "encode"], "rules": rules}}
    result = quantlab.run(
        recipe=write_recipe(Path("own.yaml"), **BASE),
        out="runs/search",
        overrides=overrides,
        methods={"halve": halve, "encode": encode},
        force=True,
    )
    assert "halve+encode" in read_csv(result.folder / "steps.csv", "step")


def test_converting_loading_and_state(cli):
    class Scaled(torch.nn.Linear):
        def forward(self, x, factor):
            return super().forward(x) * factor

    module, x = Scaled(8, 4), torch.randn(2, 8)
    shutil.copytree("int8.mlpackage", "scaled.mlpackage")
    path = quantlab.convert_module(
        module=module, inputs=x, out="scaled.mlpackage", fixed={"factor": 2}, os="ios17", force=True
    )
    model = quantlab.load(path=path, function=None, precision="fp16", device="cpu")
    ((name, kind),), (output,) = model.inputs.items(), model.outputs
    assert tuple(kind.shape) == (2, 8)
    found = model.predict(inputs={name: x.numpy()}, state=None)[output]
    assert found == pytest.approx(module(x, 2).detach().numpy(), abs=0.02)

    cli("convert", "llama", "--layout", "stateful", "--length", 8, "--out", "stateful.mlpackage")
    model = quantlab.load("stateful.mlpackage")
    state, shape = model.make_state(), model.states["key_cache_0"].shape
    model.predict({"input_ids": np.ones((1, 1), "int32"), "position": np.zeros(1, "int32")}, state)
    assert state.read_state("key_cache_0").any()
    state.write_state("key_cache_0", np.zeros(shape, "float32"))
    assert not state.read_state("key_cache_0").any()


def test_errors_and_warnings():
    assert issubclass(quantlab.InputError, ValueError)
    with pytest.raises(quantlab.InputError):
        quantlab.run("ios17.yaml", "new", overrides={"quantize.scheme": "int5"})
    with pytest.warns(quantlab.QuantlabWarning):
        quantlab.run(write_recipe(Path("unused.yaml"), **BASE))
