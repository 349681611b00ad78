"""Samples given in Python read as the same samples in files do."""

from dataclasses import make_dataclass

import datasets
import numpy as np
import pandas
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from quantlab import InputError, QuantlabWarning
from quantlab.runs.recipe.python_data import as_data, with_samples
from quantlab.support.errors import recorded_warnings
from quantlab.tasks.data import in_memory
from quantlab.tasks.data.audio import read_utterances
from quantlab.tasks.data.examples import LABELLED, SOURCES_AND_TARGETS, read_examples
from quantlab.tasks.data.images import read_images
from quantlab.tasks.data.in_memory import InMemory
from quantlab.tasks.data.kinds import holds
from quantlab.tasks.data.pairs import read_sentences
from quantlab.tasks.data.sample_file import digest_of, from_line, to_line
from quantlab.tasks.data.source import DataSource
from quantlab.tasks.data.tensors import read_tensors
from quantlab.tasks.data.text import read_text

TEXTS = ["The first one.", "", "A second, é."]
CHAT = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hi."}]
PIXELS = np.random.default_rng(0).integers(256, size=(2, 5, 7, 3), dtype=np.uint8)
SOUND = np.random.default_rng(0).integers(-9000, 9000, 800, dtype=np.int16)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["given", "kept"])
def source_of(request, tmp_path):
    """Makes a source of the samples themselves, or of the copy that a run would keep."""

    def make(data, kind, **options):
        name = as_data(data)
        if request.param == "kept":
            name.keep_in(tmp_path / "run")
            name = str(tmp_path / "run" / name)
        source = DataSource(name, **options)
        assert holds(source) == kind
        return source

    return make


def test_text(source_of):
    rows = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
    table = datasets.Dataset.from_list(rows)
    tables = table, table.with_format("numpy"), table.to_pandas()
    for data in (TEXTS, tuple(TEXTS), rows, *tables, table["text"], tables[2]["text"]):
        assert read_text(source_of(data, "text"), "evaluation").content == "\n\n".join(TEXTS)
    shouted = table.with_transform(lambda batch: {"text": [t.upper() for t in batch["text"]]})
    assert read_text(source_of(shouted, "text", rows=1), "evaluation").content == "THE FIRST ONE."
    for data in ([CHAT], [{"messages": CHAT}]):
        text = read_text(source_of(data, "text"), "evaluation")
        assert (text.has_chats, text.content) == (True, "User: Hello.\nAssistant: Hi.")


def test_pairs(source_of):
    pairs = [("a cat", "the cat", np.float32(4.5)), ("a dog", "the sea", 0)]
    frame = pandas.DataFrame(pairs, columns=["x", "y", "z"])
    columns = {"first": "x", "second": "y", "score": "z"}
    for source in (source_of(pairs, "pairs"), source_of(frame, "pairs", columns=columns)):
        found = read_sentences(source, "evaluation")
        assert (found.first, found.second) == (["a cat", "a dog"], ["the cat", "the sea"])
        assert found.scores == [4.5, 0]


def test_labelled_texts_and_targets(source_of):
    def read(data, kind, fields):
        found = read_examples(source_of(data, kind), "calibration", fields)
        return [(*row.texts, row.label) for row in found.rows], list(found.classes)

    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(2))
    table = datasets.Dataset.from_dict({"text": ["so good"], "label": [1]}, features)
    assert read(table, "text", LABELLED) == ([("so good", 1)], ["0", "1"])
    assert read([("so good", np.int64(1))], "text", LABELLED) == ([("so good", 1)], [])
    assert read([("why so", "just so", 0)], "pairs", LABELLED)[0] == [("why so", "just so", 0)]
    assert read([("so good", "so gut")], "pairs", SOURCES_AND_TARGETS)[0][0][:2] == (
        "so good",
        "so gut",
    )
    assert read(["so good"], "text", SOURCES_AND_TARGETS)[0] == [("so good", None)]


def test_images(source_of, tmp_path):
    images, labels = list(map(Image.fromarray, PIXELS)), ["cat", "dog"]
    images[1].getexif()[274] = 6
    files = [f"photos/{label}/a.png" for label in labels]
    for image, file in zip(images, files, strict=True):
        (tmp_path / file).parent.mkdir(parents=True)
        image.save(file, exif=image.getexif())
    expected = read_images(DataSource("photos"), "evaluation").samples
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=labels))
    for data in (
        list(zip(images, labels, strict=True)),
        list(zip(files, labels, strict=True)),
        [{"img": PIXELS[0], "label": "cat"}, {"img": tmp_path / files[1], "label": "dog"}],
        datasets.Dataset.from_dict({"image": files, "label": [0, 1]}, features),
    ):
        found = read_images(source_of(data, "images"), "evaluation").samples
        assert [s.content for s in found] == [s.content for s in expected]
    for data in (images, files):
        found = read_images(source_of(data, "images"), "calibration").samples
        assert [s.digest for s in found] == [s.digest for s in expected]


def test_audio(source_of):
    soundfile.write("a.wav", SOUND, 8000)
    (expected,) = read_utterances(DataSource("a.wav"), "calibration").utterances
    floats = torch.from_numpy(SOUND / 2**15)
    table = datasets.Dataset.from_dict({"audio": ["a.wav"], "text": ["some words"]})
    for data in (
        [("a.wav", "some words")],
        [{"audio": {"array": SOUND, "sampling_rate": 8000}, "sentence": "some words"}],
        [{"array": torch.stack([floats, floats]), "sampling_rate": 8000, "text": "some words"}],
        table.cast_column("audio", datasets.Audio()),
    ):
        (found,) = read_utterances(source_of(data, "audio"), "evaluation").utterances
        assert (found.digest, found.transcript) == (expected.digest, "some words")


def test_tensors(source_of):
    x = np.arange(6.0).reshape(2, 3)
    np.savez("a.npz", x=x)
    table = datasets.Dataset.from_dict({"x": [x]})
    for data in ([x], [{"x": torch.tensor(x, dtype=torch.bfloat16)}], ["a.npz"], table):
        (sample,) = read_tensors(source_of(data, "tensors"), inputs=["x"]).samples
        assert {name: a.tolist() for name, a in sample.load().items()} == {"x": x.tolist()}
    with pytest.raises(InputError, match=r"index 0: give a dictionary .* \['x', 'y'\]"):
        read_tensors(source_of([x], "tensors"), inputs=["x", "y"])
    with pytest.raises(InputError, match=r"index 0: give a dictionary .* \['x'\]"):
        read_tensors(source_of([(x, 3)], "tensors"), inputs=["x"])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ([], "is empty"),
        ((text for text in TEXTS), "of the type generator; give a path"),
        (np.zeros((4, 4)), "of the type ndarray"),
        (datasets.DatasetDict(train=None), r"has the splits \['train'\]"),
        (["a.txt", "b.txt"], "lists several sources"),
        ([torch.empty(1, device="meta")], "index 0 cannot be read"),
        (["some text", 3], "index 1: expected text"),
        ([("a", "b", "c", "d")], "index 0: cannot tell what its parts are"),
        ([{"text": "some text"}, {"other": "more"}], "index 1: there is no 'text'"),
        ([{"array": [0.1], "sampling_rate": 0}], "index 0: the `sampling_rate` is 0"),
    ],
)
def test_bad_samples_get_one_message(data, cause):
    with pytest.raises(InputError, match=cause):
        read_text(DataSource(as_data(data)), "evaluation")


@pytest.mark.parametrize("is_override", [False, True])
def test_a_list_is_a_sweep_or_samples_or_is_refused(tmp_path, is_override):
    def read(data):
        with recorded_warnings() as warnings:
            found = with_samples({"evaluate": {"data": data}}, is_override)["evaluate"]["data"]
        assert warnings == []
        return found

    (tmp_path / "my notes").write_text("")
    for sources in (
        ["wikitext2-valid", "generated", None],
        ["wikitext2-vaild", "pydoc-calibraton"],
        ["my notes", "owner/name", "absent.txt", "my data/absent.txt"],
    ):
        keys = {"calibration": {"data": sources}, "evaluate": {"sets": {"a": sources}}}
        assert with_samples(keys, is_override) == keys
    rare = ["", ".", "and/or", "x " * 2500, *["so it goes"] * 9]
    for samples in (TEXTS, ["你好", "世界"], rare, [{"data": "a.txt"}]):
        assert read(samples).held.items == samples
    for unclear, odd in [
        (["my notes", "absent"], "absent"),
        (["wikitext2-test", "wiki", "c4"], "wiki"),
        (["owner/name", "so it goes"], "so it goes"),
    ]:
        with pytest.raises(InputError, match=f"if `evaluate.data` lists .* as '{odd}' is not"):
            read(unclear)
        assert read({"items": unclear}).held.items == unclear


def test_single_words_and_files_of_one_sample_are_never_misread_in_silence(tmp_path):
    with pytest.warns(QuantlabWarning, match="read as 2 texts of one word"):
        assert with_samples({"evaluate.data": ["wiki", "c4"]})["evaluate.data"].held.items
    with pytest.raises(InputError, match="cannot tell"):
        with_samples({"evaluate.data": ["wiki", "c4"]}, True)
    with pytest.warns(QuantlabWarning, match="a run on each of 2 files"):
        assert with_samples(keys := {"evaluate.data": ["a.wav", "b.wav"]}, True) == keys
    files = [tmp_path / "a.npy", tmp_path / "b.mp4"]
    for file in files:
        file.touch()
    with recorded_warnings() as warnings:
        for samples in (files, ["cat", "dog"]):
            found = with_samples({"pipeline": print, "evaluate.data": samples})["evaluate.data"]
            assert found.held.items == as_data(samples, True).held.items == samples
    assert warnings == []


def test_samples_in_place_of_their_section_are_refused():
    for data in (TEXTS, datasets.Dataset.from_dict({"text": TEXTS})):
        with pytest.raises(InputError, match="`calibration` takes a section"):
            with_samples({"calibration": data})


def test_an_entry_may_get_its_data_from_another_key():
    keys = {"evaluate.sets.a": {"samples": 2}, "sweep.evaluate.sets.b": {"samples": [1, 2]}}
    assert with_samples(keys, True) == keys


def test_samples_are_found_wherever_data_is_taken():
    name, table = as_data(TEXTS), datasets.Dataset.from_dict({"text": TEXTS})

    def recipe(data):
        return {
            "calibration": [{"mix": [data, {"data": data, "share": 2}, "generated"]}],
            "evaluate": {"sets": {"data": data, "b.c": {"data": data}}, "samples": [1, 2]},
            "sweep": {"evaluate.data": [data, "a.txt"], "calibration": {"data": [data]}},
            "sweep.calibration.mix": [[data, "generated"]],
            "calibration.mix[0].data": data,
            "baselines": ["int8"],
        }

    assert with_samples(recipe(TEXTS)) == recipe(name)
    swept = with_samples({"evaluate": {"data": [table, table.select([0])]}})["evaluate"]["data"]
    assert [len(each.held.items) for each in swept] == [3, 1]


def test_what_cannot_be_kept_is_refused_when_its_recipe_is_run(tmp_path, monkeypatch):
    monkeypatch.setattr(in_memory, "MOST_KEPT", 1000)
    for data in ([range(3)], ["long text" * 200]):
        (name := as_data(data)).keep_in(tmp_path)
        assert isinstance(name, InMemory)
        assert name.held.items[0] is data[0]
        with pytest.raises(InputError, match="was given in Python, and there is no copy"):
            _ = DataSource(str(name)).kind


def test_a_copy_that_is_cut_short_is_refused(tmp_path):
    (name := as_data(TEXTS)).keep_in(tmp_path)
    (tmp_path / name).write_text("".join((tmp_path / name).read_text().splitlines(True)[:-1]))
    with pytest.raises(InputError, match=r"damaged \(it has 2 of its 3 samples\)"):
        read_text(DataSource(str(name)), "evaluation")


def test_samples_that_differ_have_other_digests():
    zeros = np.zeros(4, np.float32)
    samples = [1, 1.0, True, "1", [1], (1,), {1: 1}, {"1": 1}, {"$tuple": [1]}, range(1), range(2)]
    samples += [zeros, zeros.reshape(2, 2), zeros.view(np.int32), torch.zeros(4), lambda: 0]
    assert len({digest_of(sample) for sample in samples}) == len(samples)
    assert digest_of(np.eye(3)[:2].T) == digest_of(np.eye(3)[:, :2])


def test_equal_objects_have_one_digest_though_they_cannot_be_pickled():
    kind = make_dataclass("Local", ["x", "tags"])
    a, b, c = (digest_of(kind(torch.full([2], x), {"p", "q"})) for x in (1, 1, 2))
    assert a == b != c


@given(
    st.recursive(
        st.none() | st.integers() | st.floats(allow_nan=False) | st.text("$a\n") | st.binary(),
        lambda inner: (
            st.lists(inner, max_size=3)
            | st.tuples(inner)
            | st.dictionaries(st.sampled_from(["a", "$path", 3]), inner)
        ),
        max_leaves=6,
    )
)
def test_a_sample_comes_back_as_it_was(sample):
    line, is_readable = to_line(sample)
    assert (repr(from_line(line)), is_readable, line.count(b"\n")) == (repr(sample), True, 1)
