"""No model runs code of its own unless it is trusted."""

import json
import shutil
from contextlib import suppress

import pytest
import torch
from transformers import AutoModelForCausalLM

from quantlab.models.convert import open_model
from quantlab.models.convert.pretrained import load_pretrained
from quantlab.models.convert.pt2 import load_pt2
from quantlab.models.convert.source import find_source
from quantlab.support.errors import InputError
from quantlab.support.trust import trusting

CODE = """\
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({mark!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.mkdir, ()


def test_a_models_own_code_runs_only_when_trusted(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("it prompted"))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    folder, mark = shutil.copytree(llama, tmp_path / "own"), tmp_path / "ran"
    (folder / "own.py").write_text(CODE.format(mark=str(mark)))
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own"}
    config["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    (folder / "config.json").write_text(json.dumps(config))

    with pytest.raises(InputError, match="trust_remote_code: true"):
        open_model(str(folder))
    assert not mark.exists()
    source = find_source(str(folder))
    with trusting(True):
        assert (
            type(load_pretrained(AutoModelForCausalLM, source, "model")[0]).__name__ == "OwnModel"
        )
        code = source.further_digests
        (folder / "own.py").write_text("")
        assert source.further_digests != code
    assert mark.exists()
    assert not source.further_digests


def test_pickled_weights_are_refused_even_when_trusted(llama, tmp_path):
    shutil.copy(llama / "config.json", tmp_path)
    torch.save(MakesFolder(tmp_path / "ran"), tmp_path / "pytorch_model.bin")
    with trusting(True), pytest.raises(InputError, match="does not load pickled weights"):
        open_model(str(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_an_object_pickled_in_a_pt2_file_is_loaded_only_when_trusted(tmp_path):
    program = torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),))
    program._example_inputs = (torch.ones(2), MakesFolder(tmp_path / "ran")), {}
    torch.export.save(program, tmp_path / "model.pt2")
    with pytest.raises(InputError, match="trust_remote_code: true"):
        load_pt2(tmp_path / "model.pt2")
    assert not (tmp_path / "ran").exists()
    with trusting(True), suppress(InputError):
        load_pt2(tmp_path / "model.pt2")
    assert (tmp_path / "ran").exists()
