"""Text classifiers and rerankers, against transformers and scikit-learn."""

import json
import shutil
import warnings

import numpy as np
import pytest
import torch
import transformers
from architectures import TEXT, TOKENS, save
from builders import build, mb, normal
from encoder_models import WORDS, check_probe
from run_files import read_csv, write_recipe
from scipy.stats import spearmanr
from sklearn.metrics import label_ranking_average_precision_score

import quantlab
from quantlab.models.convert import open_model
from quantlab.runs.evaluate import evaluate
from quantlab.support.errors import InputError
from quantlab.tasks import infer_task
from quantlab.tasks.classification.classification import TextClassification
from quantlab.tasks.classification.labels import check_order, class_numbers
from quantlab.tasks.data.examples import LABELLED, Example, Examples, read_examples
from quantlab.tasks.data.source import DataSource

CLASSES = ["Bad", "so_so", "GOOD"]
WIDE = {"hidden_size": 64, "intermediate_size": 64}
slow = pytest.mark.slow


def texts(seed, count, most=12):
    generator = np.random.default_rng(seed)
    return [" ".join(generator.choice(WORDS, generator.integers(3, most))) for _ in range(count)]


def table(path, *rows):
    path.write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
    return DataSource(str(path))


def logits_of(folder, *columns):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(*columns, padding=True, truncation=True, max_length=48, return_tensors="pt")
    with torch.no_grad():
        return model(**inputs).logits.numpy()


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder, labels = tmp_path_factory.mktemp("classifier"), dict(enumerate(CLASSES))
    settings = TEXT | {"id2label": labels, "initializer_range": 0.4} | WIDE
    save(folder, "BertForSequenceClassification", settings)
    return folder


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    """Its package has a fixed length."""
    folder = tmp_path_factory.mktemp("reranker")
    settings = TEXT | {"num_labels": 1, "initializer_range": 0.4} | WIDE
    save(folder, "BertForSequenceClassification", settings)
    return folder, str(open_model(str(folder), length=48).path)


@slow
def test_accuracy_is_that_of_transformers_with_no_task_given(classifier, tmp_path):
    sentences, labels = [*texts(0, 29), " ".join(WORDS)], np.arange(30) % 3
    chosen = logits_of(classifier, sentences).argmax(1)
    assert len(set(chosen)) > 1
    named = [["bad", "so so", "good"][label] for label in labels]
    for column in (labels, named):
        data = table(
            tmp_path / "a.tsv", ["sentence", "label"], *zip(sentences, column, strict=True)
        )
        seen = []
        with pytest.warns(quantlab.QuantlabWarning, match="1 of the 30 texts"):
            row = evaluate(str(classifier), data, report=lambda *a, s=seen: s.append(a[2]))
        assert [m["predicted"] for m in seen] == [CLASSES[index] for index in chosen]
        assert (row["task"], row["truncated"]) == ("text-classification", 1)
        assert row["accuracy"] == pytest.approx((chosen == labels).mean())


@slow
def test_labelled_samples_may_be_given_in_python(classifier):
    sentences = texts(6, 5)
    chosen = logits_of(classifier, sentences).argmax(1).tolist()
    for labels in (chosen, [CLASSES[index] for index in chosen]):
        data = list(zip(sentences, labels, strict=True))
        assert quantlab.evaluate(classifier, data=data)["accuracy"] == 1


def test_the_named_sets_hold_labelled_sentences(shared, monkeypatch):
    monkeypatch.setenv("QUANTLAB_DATA", str(shared / "data"))
    found = read_examples(DataSource("sst2-dev"), "evaluation", LABELLED)
    assert (found.name, len(found.rows)) == ("sst2-dev", 872)
    assert set(class_numbers(found, ["NEGATIVE", "POSITIVE"])) == {0, 1}


@slow
def test_a_search_calibrates_on_plain_text_and_reports_paired_accuracy(classifier, tmp_path):
    (tmp_path / "plain.txt").write_text("\n".join(texts(1, 200)))
    table(tmp_path / "a.tsv", *zip(texts(2, 12), np.arange(12) % 3, strict=True))
    keys = {
        "model": classifier,
        "calibration": {"data": tmp_path / "plain.txt", "samples": 4},
        "quantize": {"method": "gptq"},
        "search": {"budget": {"bits_per_weight": 9}, "trials": 1, "samples": 2}
        | {"schemes": ["int4", "int8"]},
        "evaluate": {"data": tmp_path / "a.tsv"},
    }
    result = quantlab.run(write_recipe(tmp_path / "my.yaml", **keys), out=tmp_path / "run")
    ours, theirs = result.rows["quantized"], result.rows["float"]
    assert ours["accuracy_change"] == pytest.approx(ours["accuracy"] - theirs["accuracy"])
    assert ours["kl"] > theirs["kl"] == 0
    layers = read_csv(tmp_path / "run/layers.csv", "name")
    assert layers["bert_pooler_dense_weight"]["method"] == "gptq"
    assert "texts" in (tmp_path / "run/report.html").read_text()


@slow
def test_a_reranker_reads_pairs_and_is_scored_by_their_order(reranker, tmp_path):
    folder, package = reranker
    queries, passages = np.repeat(texts(3, 6), 4).tolist(), texts(4, 24)
    scores, relevant = logits_of(folder, queries, passages)[:, 0], (np.arange(24) % 4 == 1) * 1
    rows = zip(queries, passages, relevant, strict=True)
    row = evaluate(package, table(tmp_path / "a.tsv", ["query", "passage", "label"], *rows))
    assert row["accuracy"] == pytest.approx(((scores > 0) == relevant).mean())
    mrr = label_ranking_average_precision_score(relevant.reshape(6, 4), scores.reshape(6, 4))
    assert (row["mrr"], row["queries"]) == (pytest.approx(mrr), 6)

    grades = np.arange(24) / 5
    graded = table(tmp_path / "b.tsv", *zip(queries, passages, grades, strict=True))
    row = evaluate(package, graded, reference=package)
    assert row["spearman"] == pytest.approx(spearmanr(scores, grades).statistic)
    assert (row["squared_error"], row["rank_agreement"]) == (0, pytest.approx(1))
    with pytest.raises(InputError, match=r"must be numbers.*\['yes'\]"):
        evaluate(package, table(tmp_path / "c.tsv", ["text", "label"], ["w1 w2", "yes"]))


def edited(folder, copy, file, **settings):
    shutil.copytree(folder, copy)
    (copy / file).write_text(json.dumps(json.loads((copy / file).read_text()) | settings))
    return str(copy)


@slow
def test_segments_are_zeros_if_the_tokenizer_gives_none(reranker, tmp_path):
    folder, package = reranker
    names = ["input_ids", "attention_mask"]
    own = edited(folder, tmp_path / "own", "tokenizer_config.json", model_input_names=names)
    columns, seen = (texts(3, 4), texts(4, 4)), []
    data = table(tmp_path / "a.tsv", *zip(*columns, range(4), strict=True))
    with pytest.warns(quantlab.QuantlabWarning, match="gives no token_type_ids"):
        evaluate(package, data, tokenizer=own, report=lambda *a: seen.append(a[2]["predicted"]))
    expected = logits_of(own, *columns)[:, 0]
    assert np.abs(expected - logits_of(folder, *columns)[:, 0]).max() > 0.1
    np.testing.assert_allclose(seen, expected, atol=0.02)


@slow
def test_a_regression_says_one_above_a_half(reranker, tmp_path):
    own = edited(reranker[0], tmp_path / "own", "config.json", problem_type="regression")
    task = TextClassification(quantlab.load(reranker[1]), own)
    samples = task.read(table(tmp_path / "a.tsv", [A, 0], [B, 1]), "evaluation").samples
    outputs = ({"logits": torch.tensor([[score]])} for score in (0.2, 0.8))
    measures = [task.measure(*pair, None) for pair in zip(samples, outputs, strict=True)]
    assert task.summarize(measures)["accuracy"] == 1


@slow
@pytest.mark.parametrize("problem", ["regression", "multi_label_classification"])
def test_a_head_with_several_answers_is_compared_without_its_labels(problem, classifier, tmp_path):
    own = edited(classifier, tmp_path / "own", "config.json", problem_type=problem)
    keys = {
        "model": open_model(str(classifier)).path,
        "tokenizer": own,
        "quantize": {"scheme": "int4"},
        "evaluate": {"data": [{"text": text, "labels": [0, 2]} for text in texts(7, 3)]},
    }
    with pytest.warns(quantlab.QuantlabWarning, match="several answers"):
        row = quantlab.run(keys, out=tmp_path / "run").rows["quantized"]
    found = [name for name in ("accuracy", "kl", "squared_error") if row.get(name)]
    assert found == ["squared_error" if problem == "regression" else "kl"]


@slow
def test_the_models_own_padding_token_is_used_even_if_it_is_zero(reranker, tmp_path):
    own = edited(reranker[0], tmp_path / "own", "tokenizer_config.json", pad_token="[MASK]")
    task = TextClassification(model := quantlab.load(reranker[1]), own)
    (sample,) = task.read(table(tmp_path / "a.tsv", ["w1 w2", 1]), "evaluation").samples
    assert not task.runner(model).calls(sample)[0].load()["input_ids"][0, 4:].any()


@slow
@pytest.mark.parametrize(("width", "task"), [(3, "text-classification"), (32, "embedding")])
def test_a_vector_named_logits_is_still_an_embedding_of_pairs(width, task, tmp_path):
    def body(x):
        rows = mb.gather(x=normal(200, width, dtype=np.float32), indices=x)
        return mb.reduce_sum(x=rows, axes=[1], name="logits")

    package = open_model(str(build(tmp_path / "own.mlpackage", body, [((1, 4), "int32")])))
    assert infer_task(table(tmp_path / "a.tsv", [A, B, 1]), package) == task


@slow
@pytest.mark.parametrize("kind", ["one class", "each class", "a score"])
def test_the_probe_and_the_loss_agree(kind, classifier, reranker, tmp_path):
    problem = "multi_label_classification" if kind == "each class" else None
    settings = edited(classifier, tmp_path / "own", "config.json", problem_type=problem)
    own = open_model(str(classifier)).path, settings
    path, source = reranker[::-1] if kind == "a score" else own
    task = TextClassification(model := quantlab.load(path), str(source))
    data = table(tmp_path / "a.tsv", ["text"], *zip(texts(5, 240), strict=True))
    sample = task.read(data, "calibration").samples[0]
    outputs = task.runner(model).run(sample)
    assert len(outputs["logits"]) == 3
    check_probe(task, sample, outputs)


@slow
def test_a_package_from_elsewhere_is_recognised(classifier, tmp_path):
    embedding = normal(len(TOKENS), 3, dtype=np.float32)

    def body(x):
        summed = mb.reduce_sum(x=mb.gather(x=embedding, indices=x), axes=[1])
        return mb.softmax(x=summed, name="probabilities")

    path = build(tmp_path / "own.mlpackage", body, [((1, 4), "int32")])
    best = [embedding[[2, 5 + i, 6 + i, 3]].sum(0).argmax() for i in range(9)]
    rows = ([f"w{i} w{i + 1}", CLASSES[label]] for i, label in enumerate(best))
    data = table(tmp_path / "a.tsv", ["text", "label"], *rows)
    with pytest.warns(quantlab.QuantlabWarning, match="no mask"):
        assert evaluate(str(path), data, tokenizer=str(classifier))["accuracy"] == 1


def numbers(labels, classes, names=()):
    rows = [Example(f"line {i}", ("text",), label) for i, label in enumerate(labels)]
    return class_numbers(Examples("data", rows, classes=names), classes)


def test_labels_are_all_names_or_all_numbers():
    assert numbers(["good", None, "BAD"], CLASSES) == [2, None, 0]
    assert numbers([2, "1.0", False], CLASSES) == [2, 1, 0]
    assert numbers([1, 2], ["1", "2", "3"]) == [0, 1]
    assert numbers([0, 1, -1], CLASSES, names=["good", "bad"]) == [2, 0, None]
    assert numbers([1, 0], ["LABEL_0", "LABEL_1"], names=["neg", "pos"]) == [1, 0]
    with pytest.warns(quantlab.QuantlabWarning, match="some classes never occur"):
        numbers([0, 1] * 20, CLASSES)
    with pytest.raises(InputError, match="line 0 has several labels"):
        numbers([[0, 1]], CLASSES)


def test_signs_and_case_tell_classes_apart():
    assert numbers([1, -1, 0], ["-1", "0", "1"]) == [2, 0, 1]
    assert numbers(["a", "a-"], ["A-", "A"]) == [1, 0]
    assert numbers(["m", "M"], ["M", "m"]) == [1, 0]
    with pytest.raises(InputError, match="'-1' is not one of"):
        numbers([-1, 0], ["0", "1"])


def test_labels_in_another_order_get_a_warning():
    labels = CLASSES * 10
    with pytest.warns(quantlab.QuantlabWarning, match="says 'GOOD' of texts labelled 'Bad'"):
        check_order(labels, CLASSES[::-1] * 8 + CLASSES * 2)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for predicted in (labels, ["Bad"] * 30, sorted(labels)):
            check_order(labels, predicted)


@pytest.mark.parametrize("labels", [["1", "2", "3"], ["bad", "fine"], ["-1", "1"], ["0", "good"]])
def test_other_labels_are_refused_with_both_lists(labels):
    with pytest.raises(InputError) as error:
        numbers(labels, CLASSES)
    assert f"data has {labels}, and the model has {CLASSES}" in str(error.value)


A, B = "one two three", "four five six"


@pytest.mark.parametrize(
    ("rows", "columns", "read"),
    [
        ([["idx", "sentence", "question", "label"], [7, B, A, 1]], None, ((A, B), "1")),
        ([["hypothesis", "premise"], [B, A]], None, ((A, B), None)),
        ([[1, A], [0, B]], None, ((A,), "1")),
        (
            [["a", "b", "c"], ["yes", B, A]],
            {"first": "c", "second": "b", "label": "a"},
            ((A, B), "yes"),
        ),
    ],
)
def test_columns_are_found(rows, columns, read, tmp_path):
    source = DataSource(table(tmp_path / "a.tsv", *rows).data, columns=columns)
    first = read_examples(source, "evaluation", LABELLED).rows[0]
    assert (first.texts, first.label) == read


def test_a_column_that_is_named_alone_is_not_paired(tmp_path):
    path = table(tmp_path / "a.tsv", ["question", "answer", "label"], [A, B, 1]).data
    for columns, read in ((None, (A,)), ({"second": "answer"}, (A, B))):
        source = DataSource(path, column="question", columns=columns)
        first = read_examples(source, "evaluation", LABELLED).rows[0]
        assert (first.texts, first.label) == (read, "1")


def test_an_unread_text_and_an_empty_one_are_named(tmp_path):
    with pytest.warns(quantlab.QuantlabWarning, match="'reply' is not read"):
        read_examples(table(tmp_path / "a.tsv", ["text", "reply"], [A, B]), "evaluation", LABELLED)
    data = table(tmp_path / "b.tsv", ["text", "label"], [A, 1], [" ", 0])
    with pytest.raises(InputError, match="line 3: the text is empty"):
        read_examples(data, "evaluation", LABELLED)
