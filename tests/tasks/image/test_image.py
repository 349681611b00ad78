"""Vision encoders and classifiers, against transformers and scikit-learn."""

import json

import coremltools as ct
import numpy as np
import pytest
import torch
import transformers
from builders import build, normal
from coremltools.converters.mil import Builder as mb
from encoder_models import SIZES, check_probe, save_vision
from PIL import Image as Pil
from run_files import read_csv, write_recipe
from sklearn.neighbors import NearestNeighbors

import quantlab
from quantlab.models.convert import open_model
from quantlab.support.errors import InputError
from quantlab.tasks.data.source import DataSource
from quantlab.tasks.image.image import Image
from quantlab.tasks.score import score
from quantlab.weights.sites import survey

pytestmark = pytest.mark.slow

COLOURS = {"red": (200, 40, 40), "sea_green": (40, 200, 40), "2": (40, 40, 200)}
CLASSES = ["Red, crimson", "sea green", "blue"]
RESNET = {"embedding_size": 16, "hidden_sizes": [32], "depths": [1], "layer_type": "basic"}


def paint(root, seed):
    generator = np.random.default_rng(seed)
    for label, colour in COLOURS.items():
        (root / label).mkdir()
        for index in range(4):
            coarse = (generator.normal(colour, 90, (2, 2, 3))).clip(0, 255).astype(np.uint8)
            Pil.fromarray(coarse).resize((50 + index * 9, 60)).save(root / label / f"{index}.png")
    return root


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    return paint(tmp_path_factory.mktemp("pictures"), 0)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    # Its position table is for a larger image than the processor gives.
    return save_vision(tmp_path_factory.mktemp("dinov2"), **SIZES, patch_size=8, image_size=64)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return save_vision(tmp_path_factory.mktemp("resnet"), "resnet", CLASSES, **RESNET)


def in_transformers(auto_class, folder, pictures):
    files = sorted(pictures.glob("*/*.png"))
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    with torch.no_grad():
        inputs = processor([Pil.open(file) for file in files], return_tensors="pt")
        outputs = auto_class.from_pretrained(folder)(**inputs)
    return outputs, np.array([list(COLOURS).index(file.parent.name) for file in files])


def opened(path, pictures, tokenizer=None):
    model = quantlab.load(path)
    task = Image(model, tokenizer)
    data = task.read(DataSource(str(pictures)), "evaluation")
    task.check(data)
    return task, task.runner(model), data


def test_an_encoder_is_transformers_and_is_scored_by_its_neighbours(encoder, pictures):
    task, runner, data = opened(open_model(str(encoder)).path, pictures)
    outputs, labels = in_transformers(transformers.AutoModel, encoder, pictures)
    found = torch.cat([runner.run(sample)["embedding"] for sample in data.samples])
    assert torch.cosine_similarity(found, outputs.pooler_output).min() > 0.9999
    index = NearestNeighbors(n_neighbors=1, metric="cosine").fit(outputs.pooler_output)
    expected = np.mean(labels[index.kneighbors()[1][:, 0]] == labels)
    assert score(task, {"a": runner}, None, data)["a"]["accuracy"] == pytest.approx(expected)
    check_probe(task, data.samples[0], runner.run(data.samples[0]))


def test_a_classifier_is_transformers_and_its_labels_are_matched(classifier, pictures):
    package = open_model(str(classifier))
    task, runner, data = opened(package.path, pictures)
    auto_class = transformers.AutoModelForImageClassification
    outputs, labels = in_transformers(auto_class, classifier, pictures)
    found = torch.cat([runner.run(sample)["logits"] for sample in data.samples])
    torch.testing.assert_close(found.cpu(), outputs.logits, atol=5e-3, rtol=0)
    expected = np.mean(outputs.logits.argmax(1).numpy() == labels)
    assert score(task, {"a": runner}, None, data)["a"]["accuracy"] == pytest.approx(expected)
    assert all(site.name.endswith("_convolution_weight") for site in survey(package).sites)
    check_probe(task, data.samples[0], {"logits": torch.tensor([[3.0, -4.0, 1.0]])})


@pytest.mark.filterwarnings("ignore:.*fewer")
@pytest.mark.parametrize(("kind", "metric"), [("encoder", "cosine"), ("classifier", "top1")])
def test_a_search_runs_from_the_data_alone(request, pictures, tmp_path, kind, metric):
    (tmp_path / "others").mkdir()
    recipe = write_recipe(
        tmp_path / "recipe.yaml",
        model=request.getfixturevalue(kind),
        calibration={"data": paint(tmp_path / "others", 1)},
        quantize={"method": "gptq"},
        search={"budget": {"bits_per_weight": 7.9}, "schemes": ["int4", "int8"], "trials": 2},
        evaluate={"data": pictures},
        baselines=[{"method": "best"}],
    )
    quantlab.run(recipe, out=tmp_path / "run")
    rows = read_csv(tmp_path / "run/results.csv", "variant")
    assert float(rows["float"][metric]) == 1
    assert min(float(rows[variant][metric]) for variant in ("quantized", "best")) > 0.9
    assert float(rows["quantized"]["cosine"]) < 1


@pytest.mark.parametrize("is_softmax", [True, False])
def test_an_image_input_and_class_labels_need_no_processor(pictures, cli, tmp_path, is_softmax):
    def body(picture):
        means = mb.mul(x=mb.reduce_mean(x=picture, axes=[2, 3]), y=0.02)
        return mb.softmax(x=means) if is_softmax else means

    path = tmp_path / "colours.mlpackage"
    program = mb.program([mb.TensorSpec((1, 3, 8, 8))], opset_version=ct.target.iOS18)(body)
    ct.convert(
        program,
        inputs=[ct.ImageType("picture", (1, 3, 8, 8), color_layout=ct.colorlayout.BGR)],
        classifier_config=ct.ClassifierConfig(["2", "sea green", "red"]),
        minimum_deployment_target=ct.target.iOS18,
        skip_model_load=True,
    ).save(str(path))
    status, output, _ = cli("eval", path, "--data", pictures, "--reference", path, "--json")
    row = json.loads(output)
    assert (status, row["accuracy"], row["top1"], row["kl"]) == (0, 1, 1, 0)
    _, runner, data = opened(path, pictures)
    means = data.samples[0].load()["image"].mean((0, 1))[::-1] * 0.02
    found = runner.run(data.samples[0])["logits"][0].cpu()
    np.testing.assert_allclose(found - found.mean(), means - means.mean(), atol=0.05)


def test_faults_are_named_before_scoring(classifier, pictures, cli, tmp_path):
    path = open_model(str(classifier)).path
    (tmp_path / "bleu").mkdir()
    Pil.new("RGB", (9, 9)).save(tmp_path / "bleu/a.png")
    with pytest.raises(InputError, match=r"'bleu' is not one of .* nearest is 'blue'"):
        opened(path, tmp_path)
    status, _, errors = cli("eval", path, "--data", tmp_path / "bleu")
    assert (status, "--reference" in errors) == (2, True)

    def body(x):
        return mb.conv(x=x, weight=normal(4, 3, 2, 2, dtype=np.float32))

    other = build(tmp_path / "array.mlpackage", body, [((1, 3, 8, 8), "fp32")])
    with pytest.raises(InputError, match="does not say how its pixels are scaled"):
        opened(other, pictures)
    with pytest.raises(InputError, match=r"gives the shape \[1, 3, 32, 32\]"):
        opened(other, pictures, str(classifier))
