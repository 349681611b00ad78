"""Each task's digest changes with all that it feeds or scores, and runs then reuse nothing."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from builders import build, mb, normal
from encoder_models import LETTERS, WORDS, save_ctc, save_encoder
from PIL import Image
from run_files import load_study, read_csv, weight_file, write_recipe
from whisper_models import save_speech

import quantlab
from quantlab.support.errors import InputError
from quantlab.tasks import TASKS
from quantlab.tasks.data.source import DataSource
from quantlab.tasks.image.image import Image as ImageTask

pytestmark = pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")

PROCESSOR = "image/preprocessor_config.json"


def classifier(pixels):
    x = mb.reshape(x=pixels, shape=[16, 48])
    for seed in range(3):
        x = mb.tanh(x=mb.linear(x=x, weight=normal(48, 48, seed=seed, scale=0.2, dtype=np.float32)))
    head = normal(2, 48, seed=9, scale=1, dtype=np.float32)
    return mb.linear(x=mb.reduce_mean(x=x, axes=[0], keep_dims=True), weight=head, name="logits")


def embedder(tokens):
    return mb.gather(x=normal(len(WORDS) + 5, 8, dtype=np.float32), indices=tokens)


def recognizer(sound):
    weight = normal(len(LETTERS), 1, 320, dtype=np.float32)
    frames = mb.conv(x=mb.expand_dims(x=sound, axes=[1]), weight=weight, strides=[320])
    return mb.transpose(x=frames, perm=[0, 2, 1], name="logits")


def update(path, **settings):
    path = Path(path)
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


def rewrite(path, old, new):
    Path(path).write_text(Path(path).read_text().replace(old, new))


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """For each task: `TASK.mlpackage`, its model's files in `TASK`, and `TASK-data`."""
    root, generator = tmp_path_factory.mktemp("inputs"), np.random.default_rng(0)
    build(root / "image.mlpackage", classifier, [((1, 3, 16, 16), "fp32")])
    update(root / PROCESSOR, image_processor_type="ViTImageProcessor", size=16)
    labels = {"architectures": ["ViTForImageClassification"], "id2label": {0: "cat", 1: "dog"}}
    update(root / "image/config.json", model_type="vit", **labels)
    (photos := root / "image-data").mkdir()
    for index in range(11):
        pixels = generator.integers(256, size=(20, 24, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(photos / f"{index}.png")
    rows = "".join(f"{index}.png,cat\n" for index in range(11))
    (photos / "metadata.csv").write_text(f"file_name,label\n{rows}")

    build(root / "embedding.mlpackage", embedder, [((1, 8), "int32")])
    stages = [{"type": "Transformer", "path": ""}, {"type": "Pooling", "path": "pool"}]
    (save_encoder(root / "embedding") / "modules.json").write_text(json.dumps(stages))
    update(root / "embedding/pool/config.json", pooling_mode="mean")
    (root / "embedding-data.csv").write_text("first,second,score\nW1 w2,w3,1.5\nw4,w5 w6,2.5\n")

    build(root / "speech.mlpackage", recognizer, [((1, 3200), "fp32")])
    update(save_ctc(root / "speech") / "normalizer.json")
    save_speech(root / "speech-data", 0, [0.1, 0.2])
    return root


@pytest.fixture(autouse=True)
def in_a_copy(inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "copy"))
    monkeypatch.setenv("QUANTLAB_CACHE", str(tmp_path / "cache"))


def data_of(task):
    return str(next(Path().glob(f"{task}-data*")))


def read(task, **options):
    opened = TASKS[task](quantlab.load(f"{task}.mlpackage"), task, **options)
    return [opened.read(DataSource(data_of(task)), use) for use in ("calibration", "evaluation")]


FED, SCORED, NEITHER = [True, True], [False, True], [False, False]
CHANGES = {
    "image mean": (FED, lambda: update(PROCESSOR, image_mean=[0, 0, 0])),
    "image resampling": (FED, lambda: update(PROCESSOR, resample=0)),
    "image labels": (SCORED, lambda: rewrite("image-data/metadata.csv", "3.png,cat", "3.png,dog")),
    "image classes": (SCORED, lambda: update("image/config.json", id2label={0: "dog", 1: "cat"})),
    "image comment": (NEITHER, lambda: update(PROCESSOR, comment="unused")),
    "embedding vocabulary": (FED, lambda: rewrite("embedding/tokenizer.json", '"w3"', '"x3"')),
    "embedding case": (FED, lambda: update("embedding/tokenizer_config.json", do_lower_case=False)),
    "embedding pooling": (FED, lambda: update("embedding/pool/config.json", pooling_mode="max")),
    "embedding prompt": (FED, lambda: {"prompt": "w9 "}),
    "embedding scores": (SCORED, lambda: rewrite("embedding-data.csv", "1.5", "3.5")),
    "speech scaling": (FED, lambda: update("speech/preprocessor_config.json", do_normalize=False)),
    "speech padding": (FED, lambda: update("speech/preprocessor_config.json", padding_value=1)),
    "speech rate": (FED, lambda: update("speech/preprocessor_config.json", sampling_rate=8000)),
    "speech alphabet": (SCORED, lambda: update("speech/vocab.json", A=6, B=5)),
    "speech blank": (SCORED, lambda: update("speech/tokenizer_config.json", pad_token="<s>")),
    "speech spellings": (SCORED, lambda: update("speech/normalizer.json", grey="gray")),
    "speech language": (SCORED, lambda: {"language": "de"}),
    "speech transcripts": (SCORED, lambda: rewrite("speech-data/metadata.csv", "some", "no")),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_renews_the_digests_that_it_bears_on(name):
    task, (expected, change) = name.split()[0], CHANGES[name]
    before = [data.digest for data in read(task)]
    after = [data.digest for data in read(task, **change() or {})]
    assert [a != b for a, b in zip(before, after, strict=True)] == expected


def test_the_hash_in_the_results_follows_the_labels_and_not_the_model(cli):
    def data_hash():
        command = "eval", "image.mlpackage", "--data", "image-data", "--tokenizer", "image"
        return json.loads(cli(*command, "--json")[1])["data_hash"]

    first = data_hash()
    CHANGES["image mean"][1]()
    assert data_hash() == first
    CHANGES["image labels"][1]()
    assert data_hash() != first


def recipe(**keys):
    model = {"model": "image.mlpackage", "tokenizer": "./image", "task": "image"}
    return write_recipe(Path("recipe.yaml"), **model, evaluate={"data": "./image-data"}, **keys)


def search():
    return recipe(
        calibration={"data": "./image-data", "samples": 6},
        quantize={"method": "gptq"},
        search={
            "pareto": {"bits_per_weight": [4.8, 8.5]},
            "schemes": ["int4", "int8"],
            "trials": 4,
        },
    )


def losses(run):
    return {row["schemes"]: row["kl"] for row in read_csv(Path(run, "trials.csv"))}


@pytest.mark.slow
def test_a_new_processor_gives_what_an_empty_cache_gives(monkeypatch, tmp_path):
    quantlab.run(search(), "before")
    CHANGES["image mean"][1]()
    with pytest.raises(InputError, match=r"data.*--force"):
        quantlab.run(search(), "before")
    quantlab.run(search(), "kept")
    monkeypatch.setenv("QUANTLAB_CACHE", str(tmp_path / "empty"))
    quantlab.run(search(), "fresh")
    before, kept, fresh = (weight_file(Path(r)).read_bytes() for r in ("before", "kept", "fresh"))
    assert kept == fresh != before
    assert losses("kept") == losses("fresh") != losses("before")


@pytest.mark.slow
def test_a_study_that_was_keyed_on_the_data_alone_is_measured_again_once(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ImageTask, "used", lambda *_: None)
        quantlab.run(search(), "old")
    stored, stale = load_study("old").trials, losses("old")
    CHANGES["image mean"][1]()
    other = {"quantize.method": "rtn", "search.storage": f"sqlite:///{Path.cwd()}/old/study.db"}
    with pytest.raises(InputError, match="has changed: the method"):
        quantlab.run(search(), "other", overrides=other)
    for out in ("old", "fresh"):
        quantlab.run(search(), out)
    resumed, fresh = losses("old"), losses("fresh")
    assert load_study("old").trials == stored
    assert all(resumed[plan] != stale[plan] for plan in stale)
    assert len(shared := resumed.keys() & fresh.keys()) > 1
    assert all(resumed[plan] == fresh[plan] for plan in shared)

    monkeypatch.setattr("quantlab.search.study.objective.Objective.figures", None)
    quantlab.run(search(), "old")
    assert losses("old") == resumed


@pytest.mark.slow
def test_a_sweep_scores_its_finished_cells_again():
    def accuracies():
        rows = quantlab.run(recipe(quantize={"scheme": ["int8", "int4"]}), "sweep").rows
        return np.array([row["accuracy"] for row in rows.values()])

    before = accuracies()
    rewrite("image-data/metadata.csv", "cat", "dog")
    assert accuracies() == pytest.approx(1 - before)
    CHANGES["image classes"][1]()
    assert accuracies() == pytest.approx(before)
    # The cell's own recipe is run on other labels, which are then put back.
    rewrite("image-data/metadata.csv", "dog", "cat")
    quantlab.run("sweep/scheme=int8/recipe.yaml", "sweep/scheme=int8")
    rewrite("image-data/metadata.csv", "cat", "dog")
    assert accuracies() == pytest.approx(before)


@pytest.mark.parametrize(
    ("task", "shown"),
    [
        ("image", "'0.png, 24 x 20 pixels, labelled cat'"),
        ("embedding", "'[CLS] w1 w2 [SEP] | [CLS] w3 [SEP]'"),
        ("speech", "'0.wav, 0.1 s: some words here'"),
    ],
)
def test_eval_shows_its_first_sample(cli, task, shown):
    given = "--data", data_of(task), "--tokenizer", task, "--task", task
    status, output, errors = cli("eval", f"{task}.mlpackage", *given, "--json")
    assert (status, json.loads(output)["task"]) == (0, task)
    assert shown in errors
    assert "First sample" not in output


def test_eval_names_the_column(cli):
    Path("image-data/listed.jsonl").write_text('{"img": "1.png", "label": "dog"}')
    given = "--data", "image-data/listed.jsonl", "--tokenizer", "image"
    assert "listed.jsonl (column img): '1.png" in cli("eval", "image.mlpackage", *given)[2]


def test_the_default_of_an_optional_input_is_part_of_the_digest():
    inputs = [((4,), "fp32")] * 2
    model = quantlab.load(build(Path("sum.mlpackage"), lambda x, y: mb.add(x=x, y=y), inputs))
    np.savez("sample.npz", x=np.ones(4, np.float32))
    digests = set()
    for default in (0.0, 1.0):
        model.input_features["y"] = replace(model.input_features["y"], default=default)
        digests.add(
            TASKS["tensors"](model, None).read(DataSource("sample.npz"), "evaluation").digest
        )
    assert len(digests) == 2
