import io
import shutil
import subprocess
import sys
import tarfile
import tracemalloc

import numpy as np
import pytest
import soundfile
from data_files import fake_hub, write_csv, write_json_lines, write_repository

from quantlab.support.errors import InputError, QuantlabWarning
from quantlab.tasks.data.audio import read_utterances
from quantlab.tasks.data.kinds import holds
from quantlab.tasks.data.source import DataSource

RATE = 16_000
TEXTS = ['"Well, then', "Café; crème", 'he said."']
AUDIO = {"_type": "Audio"}


def tone(seconds=0.5, rate=RATE, pitch=440):
    return 0.4 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate)


def noise(seconds):
    return np.random.default_rng(0).uniform(-0.3, 0.3, round(seconds * RATE))


def encoded(samples, format="WAV", rate=RATE, **options):
    stream = io.BytesIO()
    soundfile.write(stream, samples, rate, format=format, **options)
    return stream.getvalue()


def read(path, purpose="evaluation", **options):
    return read_utterances(DataSource(str(path), **options), purpose).utterances


def only(path):
    (utterance,) = read(path, "calibration")
    return utterance


def transcripts(path, **options):
    return [utterance.transcript for utterance in read(path, **options)]


@pytest.fixture
def clips(tmp_path):
    for index in range(3):
        soundfile.write(tmp_path / f"{index}.wav", tone(pitch=300 + 100 * index), RATE)
    return [[f"{index}.wav", text] for index, text in enumerate(TEXTS)]


@pytest.mark.parametrize("rate", [8000, 44_100])
@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3", "ogg"])
def test_any_format_is_resampled_and_mixed_down(suffix, rate, tmp_path):
    left = tone(1, rate)
    soundfile.write(tmp_path / f"a.{suffix}", np.stack([left, left / 2], axis=1), rate)
    utterance = only(tmp_path)
    samples = utterance.load(RATE)
    assert (samples.dtype, samples.shape, utterance.seconds) == (np.float32, (RATE,), 1)
    stored = soundfile.read(tmp_path / f"a.{suffix}")[0].mean(axis=1)
    tolerance = 1e-3 + np.abs(stored - 0.75 * left).max()  # What the encoder itself lost.
    np.testing.assert_allclose(samples[800:-800], 0.75 * tone(1)[800:-800], atol=tolerance)


@pytest.mark.parametrize("samples", [np.zeros(RATE), np.array([0.5]), tone(31.6)])
def test_silent_short_and_long_audio_is_whole(samples, tmp_path):
    soundfile.write(tmp_path / "a.wav", samples, RATE)
    np.testing.assert_allclose(only(tmp_path).load(RATE), samples, atol=1e-4)
    assert len(only(tmp_path).load(4000)) == max(len(samples) // 4, 1)


def test_a_digest_stands_for_the_sound(tmp_path):
    samples = (tone() * 30_000).astype(np.int16)
    for name, content in {"10.wav": samples, "2.flac": samples, "1.wav": samples[1:]}.items():
        soundfile.write(tmp_path / name, content, RATE)
    (tmp_path / "._1.wav").write_text("left by macOS")
    found = read(tmp_path, "calibration")
    assert [utterance.name for utterance in found] == ["1.wav", "2.flac", "10.wav"]
    assert found[0].digest != found[1].digest == found[2].digest
    with pytest.raises(InputError, match="has no transcripts"):
        read(tmp_path)


def test_every_fault_is_named_at_once(tmp_path, clips):
    faulty = {
        "empty.wav": b"",
        "words.wav": b"no sound in here",
        "pointer.wav": b"version https://git-lfs.github.com/spec/v1",
        "none.wav": encoded(np.zeros(0)),
        "nan.wav": encoded(np.full(9, np.nan), subtype="FLOAT"),
    }
    for format in ("WAV", "FLAC", "MP3", "OGG"):
        whole = encoded(noise(3), format)
        faulty[f"half.{format}"] = whole[: len(whole) // 2]
        faulty[f"most.{format}"] = whole[: len(whole) * 9 // 10]
    for name, content in faulty.items():
        (tmp_path / name).write_bytes(content)
    rows = [*([name, "x"] for name in faulty), ["absent.wav", "x"], ["0.wav", ""], clips[1]]
    write_csv(tmp_path / "metadata.csv", [["file_name", "text"], *rows])
    with pytest.raises(InputError, match="15 of the 16 utterances") as error:
        read(tmp_path)
    for line, (name, _) in enumerate(rows[:-1], 2):
        assert f"{name} ({tmp_path / 'metadata.csv'}, line {line})" in str(error.value)


def test_an_mp3_that_states_no_length_is_never_cut(tmp_path):
    def without_first_frame(samples, **options):
        content = encoded(samples, "MP3", **options)
        (tmp_path / "a.mp3").write_bytes(content[content.index(content[:2], 4) :])
        return tmp_path

    constant = without_first_frame(noise(4), bitrate_mode="CONSTANT", compression_level=0.5)
    assert only(constant).seconds == pytest.approx(4, abs=0.2)
    rising = without_first_frame(np.r_[np.zeros(RATE), noise(3)])
    assert only(rising).seconds == pytest.approx(4, abs=0.2)
    with pytest.raises(InputError, match="longer than its header says"):
        only(without_first_frame(np.r_[noise(1), np.zeros(20 * RATE)]))


@pytest.mark.parametrize("delimiter", [",", ";", "\t", "|"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("top", [[], [["File Name", "Transcription"]], [["Our clips"], []]])
def test_metadata_as_people_save_it(delimiter, encoding, top, clips, tmp_path):
    write_csv(tmp_path / "metadata.csv", [*top, *clips, ["", ""]], encoding, delimiter=delimiter)
    assert transcripts(tmp_path) == TEXTS
    assert holds(DataSource(str(tmp_path))) == "audio"


def test_other_columns_are_refused_with_the_key_that_settles_it(clips, tmp_path):
    table = write_csv(tmp_path / "list.csv", [["clip", "words"], *clips])
    assert holds(DataSource(str(table))) == "audio"
    with pytest.raises(InputError, match=r"set `columns\.audio`"):
        read(table)
    with pytest.raises(InputError, match="did you mean 'words'"):
        read(table, columns={"audio": "clip", "text": "wrods"})
    assert transcripts(table, columns={"audio": "clip", "text": "words"}) == TEXTS
    write_csv(table, [["anna", *clip] for clip in clips])
    with pytest.raises(InputError, match="position from 0"):
        read(table)
    assert transcripts(table, column=2) == TEXTS
    assert read(table, columns={"speaker": 0, "audio": 1, "text": 2})[0].speaker == "anna"
    lines = write_json_lines(tmp_path / "list.jsonl", [{"audio": "0.wav", "language": "en"}])
    with pytest.raises(InputError, match="is the text; set `column`"):
        read(lines)


def test_ljspeech_and_common_voice_use_no_quoting(clips, tmp_path):
    for folder in ("lj/wavs", "voice/clips"):
        (tmp_path / folder).mkdir(parents=True)
        for name, _ in clips:
            shutil.copy(tmp_path / name, tmp_path / folder)
    lines = "".join(f"{n[0]}|{text.upper()}|{text}\n" for n, text in clips)
    (tmp_path / "lj/metadata.csv").write_text(lines)
    lines = "".join(f"abc\t{name}\t{text}\t2\n" for name, text in clips)
    (tmp_path / "voice/test.tsv").write_text(f"client_id\tpath\tsentence\tup_votes\n{lines}")
    assert transcripts(tmp_path / "lj") == transcripts(tmp_path / "voice/test.tsv") == TEXTS
    assert read(tmp_path / "voice/test.tsv")[0].speaker == "abc"


def test_a_manifest_may_cut_segments(tmp_path):
    soundfile.write(tmp_path / "a.wav", noise(3), RATE, "FLOAT")
    row = {"audio_filepath": "a.wav", "text": "it\N{RIGHT SINGLE QUOTATION MARK}s\xa0here"}
    manifest = tmp_path / "manifest.json"
    write_json_lines(manifest, [row | {"duration": 2.9}, row | {"offset": 1, "duration": 0.5}])
    whole, part = read(manifest)
    assert (whole.seconds, part.name, part.transcript) == (3, "a.wav@1", "it's here")
    np.testing.assert_allclose(part.load(RATE), noise(3)[16_000:24_000], atol=1e-7)
    with pytest.raises(InputError, match=r"lasts 3\.00 s, but is wanted up to 4 s"):
        read(write_json_lines(manifest, [row | {"offset": 2, "duration": 2}]))
    with pytest.warns(QuantlabWarning, match="read whole"):
        assert read(write_json_lines(manifest, [row | {"duration": 1}]))[0].seconds == 3


def test_only_silence_may_have_an_empty_transcript(clips, tmp_path):
    soundfile.write(tmp_path / "silence.wav", np.zeros(99), RATE)
    table = write_csv(tmp_path / "a.csv", [["path", "text"], ["silence.wav", ""], ["0.wav", ""]])
    assert transcripts(table, rows=1) == [""]
    assert transcripts(table, purpose="calibration") == ["", None]


def write_librispeech(root, speakers):
    for speaker in speakers:
        (chapter := root / f"{speaker}/7").mkdir(parents=True)
        (chapter / f"{speaker}-7.trans.txt").write_text(f"{speaker}-7-0000 I AM {speaker}\n")
        soundfile.write(chapter / f"{speaker}-7-0000.flac", tone(pitch=speaker), RATE)


def test_librispeech_at_any_level(tmp_path):
    write_librispeech(tmp_path / "dev", [174, 84])
    assert transcripts(tmp_path) == ["I AM 84", "I AM 174"]
    for level in ("dev/84", "dev/84/7", "dev/84/7/84-7-0000.flac"):
        (found,) = read(tmp_path / level)
        assert (found.name, found.speaker, found.transcript) == ("84-7-0000.flac", "84", "I AM 84")
    (tmp_path / "dev/84/7/84-7-0000.flac").rename(tmp_path / "dev/84/7/84-7-0001.flac")
    with pytest.raises(
        InputError, match=r"0000.flac does not exist\n.*0001.flac has no transcript"
    ):
        read(tmp_path)


def test_named_sets_are_the_same_from_the_hub_and_from_disk(tmp_path, monkeypatch):
    speakers = [777, 174, 84]
    write_librispeech(tmp_path / "librispeech/dev-clean", speakers)
    files = [next(tmp_path.rglob(f"{speaker}-7-0000.flac")) for speaker in speakers]
    columns = {
        "file": ["/elsewhere.flac"] * 3,
        "audio": [{"bytes": file.read_bytes(), "path": file.name} for file in files],
        "text": [f"I AM {speaker}" for speaker in speakers],
        "speaker_id": speakers,
    }
    fake_hub(monkeypatch, {"validation": columns})

    def described():
        sets = (read(f"librispeech-{name}") for name in ("calibration", "test"))
        return [[(u.speaker, u.name, u.digest, u.transcript) for u in found] for found in sets]

    from_hub = described()
    assert [[row[0] for row in rows] for rows in from_hub] == [["84", "777"], ["174"]]
    monkeypatch.delattr("datasets.load_dataset_builder")
    monkeypatch.setenv("QUANTLAB_DATA", str(tmp_path))
    assert described() == from_hub
    with pytest.raises(InputError, match="holds pairs, but this task needs audio"):
        read("stsb-dev")


@pytest.mark.slow
def test_the_shared_speakers_are_disjoint(shared, monkeypatch):
    monkeypatch.setenv("QUANTLAB_DATA", str(shared / "data"))
    sets = [read(f"librispeech-{name}") for name in ("calibration", "test")]
    first, second = ({utterance.speaker for utterance in found} for found in sets)
    assert (len(first), len(second), len(first | second), sum(map(len, sets))) == (8, 32, 40, 320)


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    cells = [{"bytes": encoded(tone(rate=8000), "FLAC", 8000), "path": None}] * 3
    columns = {"speech": cells, "sentence": TEXTS}
    return write_repository(tmp_path / "corpus", "test", columns, speech=AUDIO)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_hugging_face_repository(streaming, repository):
    assert holds(DataSource(str(repository))) == "audio"
    found = read(repository, streaming=streaming, rows=2)
    assert [(u.name, u.transcript) for u in found] == [("row 1", TEXTS[0]), ("row 2", TEXTS[1])]
    np.testing.assert_allclose(found[1].load(RATE)[400:-400], tone()[400:-400], atol=1e-3)
    assert transcripts(next(repository.rglob("*.parquet"))) == TEXTS


@pytest.mark.parametrize("streaming", [False, True])
def test_a_repository_of_loose_files(streaming, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    for split in ("train", "test"):
        (folder := tmp_path / "loose" / split).mkdir(parents=True)
        soundfile.write(folder / "a.wav", tone(), RATE)
        write_csv(folder / "metadata.csv", [["file_name", "text"], ["a.wav", split]])
    (found,) = read(tmp_path / "loose", split="test", streaming=streaming)
    assert (found.name, found.transcript, found.seconds) == ("test/a.wav", "test", 0.5)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_repository_of_archives(streaming, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    soundfile.write(tmp_path / "a.wav", tone(), RATE)
    (tmp_path / "a.txt").write_text("words")
    (tmp_path / "shards").mkdir()
    with tarfile.open(tmp_path / "shards/test.tar", "w") as archive:
        for name in ("a.wav", "a.txt"):
            archive.add(tmp_path / name, name)
    (found,) = read(tmp_path / "shards", split="test", column="txt", streaming=streaming)
    assert (found.name, found.transcript, found.seconds) == ("a.wav", "words", 0.5)


@pytest.mark.slow
def test_a_stream_does_not_stay_in_memory(monkeypatch):
    content = encoded(noise(3))
    columns = {"audio": [{"bytes": content, "path": None}] * 200, "text": ["a"] * 200}
    fake_hub(monkeypatch, {"test": columns})
    read("some/speech", streaming=True, rows=1)
    tracemalloc.start()
    try:
        found = read("some/speech", streaming=True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(found) == 200
    assert peak < 50 * len(content)


@pytest.mark.slow
def test_local_files_are_read_without_heavy_imports(clips, tmp_path):
    write_csv(tmp_path / "metadata.csv", clips)
    code = (
        "import sys; from quantlab.tasks.data import audio, kinds, source;"
        "data = source.DataSource(sys.argv[1]); kinds.holds(data);"
        "audio.read_utterances(data, 'evaluation');"
        "print(sys.modules.keys() & {'torch', 'datasets'})"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True) == "set()\n"
