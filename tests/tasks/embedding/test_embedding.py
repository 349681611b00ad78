"""Sentence embedders, against sentence-transformers and SciPy."""

import json
import shutil

import numpy as np
import pytest
import scipy.stats
import torch
from builders import build, normal
from coremltools.converters.mil import Builder as mb
from dumps import shrunk
from encoder_models import WORDS, check_probe, save_encoder
from run_files import read_csv, write_recipe
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from sklearn.neighbors import NearestNeighbors

import quantlab
from quantlab.fitting.statistics.hessians import input_statistics
from quantlab.models.convert import open_model
from quantlab.models.rebuild import rebuild
from quantlab.support.errors import InputError, QuantlabWarning
from quantlab.tasks import vectors
from quantlab.tasks.data.source import DataSource
from quantlab.tasks.embedding.embedding import Embedding
from quantlab.tasks.embedding.pooling import read_pooling
from quantlab.weights.sites import survey

pytestmark = pytest.mark.slow

MODES = ("lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean")
LENGTH = 16


def sentences(count, seed, longest=12):
    generator = np.random.default_rng(seed)
    return [" ".join(generator.choice(WORDS, generator.integers(1, longest))) for _ in range(count)]


def lines(path, texts):
    path.write_text("\n".join(texts))
    return DataSource(str(path))


def embed(model, texts, tmp_path, tokenizer=None):
    task = Embedding(model, tokenizer)
    data = task.read(lines(tmp_path / "lines.txt", texts), "evaluation")
    task.check(data)
    runner = task.runner(model)
    return torch.cat([runner.run(sample)["embedding"] for sample in data.samples]).cpu().numpy()


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    encoder = save_encoder(tmp_path_factory.mktemp("bert"))
    stages = [
        modules.Transformer(str(encoder), max_seq_length=LENGTH),
        modules.Pooling(48, MODES),
        modules.Dense(48 * len(MODES), 40, use_residual=True),
        modules.LayerNorm(40),
        modules.Normalize(),
    ]
    return SentenceTransformer(modules=stages, device="cpu")


@pytest.fixture(scope="module")
def folder(oracle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    oracle.save(str(folder), create_model_card=False)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return quantlab.load(open_model(str(folder)).path)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    rows = list(zip(sentences(40, 1), sentences(40, 2), np.arange(40) % 7 / 2, strict=True))
    path = tmp_path_factory.mktemp("pairs") / "pairs.csv"
    path.write_text("".join(f"{a},{b},{score}\n" for a, b, score in rows))
    return path, *zip(*rows, strict=True)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_every_stage_is_inside_the_package(oracle, model, tmp_path, precision):
    texts = [*sentences(6, 0), " ".join(WORDS[:40])]
    with pytest.warns(QuantlabWarning, match=r"1 of the 7 sentences .* 16 tokens"):
        found = embed(quantlab.load(model.package.path, precision=precision), texts, tmp_path)
    np.testing.assert_allclose(found, oracle.encode(texts), atol=3e-3)
    assert str(model.input_shapes("input_ids")) == f"[1, 2 to {LENGTH}]"


def test_padding_changes_nothing(model):
    tokens, mask = np.arange(5, 15)[None], (np.arange(10) < 6)[None]
    padded = model.predict({"input_ids": tokens, "attention_mask": mask})
    exact = model.predict({"input_ids": tokens[:, :6], "attention_mask": mask[:, :6]})
    np.testing.assert_allclose(padded["embedding"], exact["embedding"], atol=1e-5)


def test_a_plain_encoder_with_a_sliding_window_is_averaged_at_a_fixed_length(tmp_path):
    options = {"sliding_window": 3, "num_key_value_heads": 2}
    folder = str(save_encoder(tmp_path, "mistral", **options))
    with pytest.warns(QuantlabWarning, match="tokens are averaged"):
        model = quantlab.load(open_model(folder, length=14, task="embedding").path)
    stages = [modules.Transformer(folder), modules.Pooling(48, "mean")]
    texts = sentences(4, 3)
    expected = SentenceTransformer(modules=stages, device="cpu").encode(texts, batch_size=1)
    np.testing.assert_allclose(embed(model, texts, tmp_path), expected, atol=5e-3)

    task = Embedding(model, None)
    data = task.read(lines(tmp_path / "lines.txt", texts), "calibration")
    found = input_statistics(task.runner(model), data.samples, survey(model.package).sites)
    counts = {statistics.count for _, statistics in found if statistics}
    assert counts == {sum(len(text.split()) + 2 for text in texts)}


def test_a_search_reports_spearman_cosine_and_recall(oracle, folder, pairs, tmp_path):
    path, first, second, scores = pairs
    lines(tmp_path / "calibration.txt", sentences(70, 4))
    recipe = write_recipe(
        tmp_path / "recipe.yaml",
        model=folder,
        calibration={"data": "calibration.txt", "samples": 50},
        quantize={"method": "gptq"},
        search={
            "budget": {"bits_per_weight": 7.5},
            "schemes": ["int4", "int8"],
            "trials": 2,
            "samples": 4,
        },
        evaluate={"data": path},
        baselines=[{"method": "best"}],
    )
    with pytest.warns(QuantlabWarning, match="fewer"):  # The dense stage sees a row a sentence.
        quantlab.run(recipe, out=tmp_path / "run")
    rows = read_csv(tmp_path / "run/results.csv", "variant")
    similarities = (oracle.encode(list(first)) * oracle.encode(list(second))).sum(1)
    plain, quantized = rows["float"], rows["quantized"]
    expected = scipy.stats.spearmanr(scores, similarities).statistic
    assert float(plain["spearman"]) == pytest.approx(expected, abs=0.01)
    assert (float(plain["cosine"]), float(plain["recall"])) == (1, 1)
    assert 0.95 < float(quantized["cosine"]) < 1
    steps = read_csv(tmp_path / "run/steps.csv")
    assert float(steps[3]["cosine_distance"]) < 0.1 * float(steps[0]["cosine_distance"])
    change = float(quantized["spearman"]) - float(plain["spearman"])
    assert float(quantized["spearman_change"]) == pytest.approx(change, abs=1e-5)


def test_plain_text_needs_a_reference(model, cli, tmp_path):
    source = lines(tmp_path / "lines.txt", sentences(3, 0))
    status, _, errors = cli("eval", model.package.path, "--data", source.data)
    assert status == 2
    assert "--reference" in errors


def test_the_probe_measures_the_loss(model, pairs):
    task = Embedding(model, None)
    sample = task.read(DataSource(str(pairs[0])), "evaluation").samples[0]
    check_probe(task, sample, task.runner(model).run(sample))


def test_token_states_from_elsewhere_are_pooled_as_the_named_model_says(oracle, folder, tmp_path):
    table = normal(len(WORDS) + 5, 48, dtype=np.float32)

    def body(b, a):
        states = mb.mul(
            x=mb.gather(x=table, indices=a),
            y=mb.expand_dims(x=mb.cast(x=b, dtype="fp32"), axes=[2]),
        )
        return states, mb.tanh(x=mb.reduce_mean(x=states, axes=[1]))

    path = build(tmp_path / "states.mlpackage", body, [((2, 20), "int32")] * 2)
    texts = sentences(3, 5)
    found = embed(quantlab.load(path), texts, tmp_path, str(folder))
    for text, vector in zip(texts, found, strict=True):
        tokens = oracle.tokenizer(text)["input_ids"]
        features = {"token_embeddings": torch.from_numpy(table[tokens])[None]}
        for stage in list(oracle)[1:]:
            features = stage(features)
        np.testing.assert_allclose(vector, features["sentence_embedding"][0].detach(), atol=1e-5)


@pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")
def test_the_embedders_dump_is_fed_as_it_is(shared, folder, tmp_path):
    package = rebuild(shrunk.embedder(shared, tmp_path), tmp_path / "dump.mlpackage")
    found = embed(quantlab.load(package.path), sentences(2, 6), tmp_path, str(folder))
    np.testing.assert_allclose(np.linalg.norm(found, axis=1), 1, atol=1e-3)
    assert not np.allclose(*found)


def test_another_kind_of_package_is_refused(folder, tmp_path):
    path = build(tmp_path / "x.mlpackage", lambda x: mb.relu(x=x), [((1, 8), "fp32")])
    with pytest.raises(InputError, match="needs a model from tokens"):
        Embedding(quantlab.load(path), str(folder))


def test_older_pooling_files_are_read(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps(flags))
    assert read_pooling(tmp_path, "model").modes == ["cls", "mean"]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("modules.json", "[", "not JSON"),
        ("modules.json", '[{"type": "StaticEmbedding"}]', "has the stages StaticEmbedding"),
        ("1_Pooling/config.json", '{"pooling_mode": "men"}', "did you mean 'mean'"),
        ("2_Dense/config.json", '{"in_features": 3, "out_features": 3}', "cannot be read"),
        ("2_Dense/model.safetensors", None, "pickled"),
    ],
)
def test_faulty_stages_are_named(folder, tmp_path, file, content, message):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / file).unlink()
    if content:
        (tmp_path / file).write_text(content)
    with pytest.raises(InputError, match=message):
        read_pooling(tmp_path, "model")


def test_spearman_with_ties_is_scipys():
    generator = np.random.default_rng(0)
    scores = generator.integers(6, size=200)
    ours, theirs = (np.round(scores + generator.normal(size=200) * noise) for noise in (2, 1))
    found = vectors.spearman(scores, ours, theirs)
    a, b = (scipy.stats.spearmanr(scores, values).statistic for values in (ours, theirs))
    assert (found["spearman"], found["spearman_change"]) == pytest.approx((a, a - b))
    assert found["spearman_low"] < a < found["spearman_high"]
    assert found["spearman_change_low"] < a - b < found["spearman_change_high"] < 0
    assert vectors.spearman([1, 1, 1], [1, 2, 3], None)["spearman"] is None


def test_recall_is_that_of_scikit_learns_neighbours(monkeypatch):
    monkeypatch.setattr(vectors, "_SIMILARITIES_AT_ONCE", 500)
    theirs = torch.randn(60, 8, generator=torch.Generator().manual_seed(0))
    units = [vectors.directions(v, "") for v in (theirs.round(decimals=0) + theirs / 9, theirs)]
    a, b = (NearestNeighbors(n_neighbors=10).fit(v).kneighbors()[1] for v in units)
    expected = np.mean([len(set(x) & set(y)) / 10 for x, y in zip(a, b, strict=True)])
    repeated = (np.concatenate([v, v[:7]]) for v in units)
    assert vectors.recall(*repeated)["recall"] == pytest.approx(expected)
    assert expected < 0.95
