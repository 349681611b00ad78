"""A model's tokenizer, processor and pooling come from the commit that it was converted at."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from encoder_models import save_encoder

from quantlab.support.errors import InputError
from quantlab.tasks.embedding.pooling import model_folder, read_settings
from quantlab.tasks.preprocessors import class_names, load_image_processor
from quantlab.tasks.tokenizer import load_tokenizer, tokenizer_name

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture(scope="module", autouse=True)
def hub(tmp_path_factory):
    """An offline hub cache with two commits of `owner/model`, whose files state 10 and 20."""
    cache, model = tmp_path_factory.mktemp("hub"), save_encoder(tmp_path_factory.mktemp("bert"))
    (refs := cache / "models--owner--model/refs").mkdir(parents=True)
    for commit, ref, number in ((OLD, "v1", 10), (NEW, "main", 20)):
        (refs / ref).write_text(commit)
        folder = shutil.copytree(model, refs.parent / "snapshots" / commit)
        for name, settings in {
            "tokenizer_config": {"model_max_length": number},
            "sentence_bert_config": {"max_seq_length": number},
            "preprocessor_config": {"image_processor_type": "ViTImageProcessor", "size": number},
            "config": {
                "architectures": ["BertForTokenClassification"],
                "id2label": {0: str(number)},
            },
        }.items():
            file = folder / f"{name}.json"
            before = json.loads(file.read_text()) if file.exists() else {}
            file.write_text(json.dumps(before | settings))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        yield


@pytest.mark.parametrize(
    ("given", "number"), [(None, 10), ("owner/model", 20), ("owner/model@v1", 10)]
)
def test_every_loader_reads_the_same_commit(given, number):
    metadata = {"quantlab.source": "owner/model", "quantlab.revision": OLD}
    name = tokenizer_name(SimpleNamespace(metadata=metadata), given)
    assert load_tokenizer(name).model_max_length == number
    assert load_image_processor(name).size["height"] == number
    assert class_names(name) == [str(number)]
    assert read_settings(model_folder(name, with_stages=True)).length == number


def test_an_unknown_revision_never_falls_back(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="owner/model@v2"):
        load_tokenizer("owner/model@v2")
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()
    with pytest.raises(InputError, match="is a path, so it has no revisions"):
        load_tokenizer("model@v1")
