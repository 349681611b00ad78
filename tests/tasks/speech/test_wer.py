import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from transformers.models.whisper.english_normalizer import BasicTextNormalizer
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from quantlab.support.errors import InputError, QuantlabWarning
from quantlab.tasks.speech.normalizers import Normalizer, normalizer
from quantlab.tasks.speech.wer import count_errors, summarize_errors

SENTENCES = st.lists(st.sampled_from(["a", "b", "ab", "é"]), max_size=7).map(" ".join)
PLAIN = Normalizer("plain", str)


def distance(first, second):
    row = list(range(len(second) + 1))
    for i, x in enumerate(first, 1):
        above, row = row, [i]
        for j, y in enumerate(second, 1):
            row.append(min(above[j] + 1, row[-1] + 1, above[j - 1] + (x != y)))
    return row[-1]


def summary(rows):
    return summarize_errors([count_errors(*row, PLAIN) for row in rows])


@given(SENTENCES, SENTENCES, SENTENCES)
def test_counts_are_edit_distances(truth, heard, before):
    found = count_errors(truth, heard, before, PLAIN)
    errors = distance(truth.split(), heard.split())
    assert found["substitutions"] + found["deletions"] + found["insertions"] == errors
    assert found["deletions"] - found["insertions"] == len(truth.split()) - len(heard.split())
    assert found["wer"] == 100 * errors / max(len(truth.split()), 1)
    assert found["character_errors"] == distance(truth, heard)
    assert found["extra_errors"] == errors - distance(truth.split(), before.split())


def test_rates_are_of_the_corpus():
    found = summary([("a b c d", "a x c", "a b c d"), ("", "a", "a"), ("e", "e", "")])
    counts = [found[name] for name in ("substitutions", "deletions", "insertions", "words")]
    assert (counts, found["wer"], found["cer"], found["wer_change"]) == ([1, 1, 1, 5], 60, 50, 20)
    assert found["worse_share"] == found["better_share"] == 1 / 3
    alone = summary([("a", "b", None)])
    assert (alone["wer"], alone["wer_low"], "wer_change" in alone) == (100, None, False)
    with pytest.raises(InputError, match="no words"):
        summary([("", "a", None)])


def test_the_interval_of_a_change_is_paired():
    generator = np.random.default_rng(0)
    words = generator.integers(10, 20, 100)
    before = generator.integers(0, 9, 100)
    after = before + (generator.random(100) < 0.3)
    found = summary(
        ("a " * n, "a " * (n - a), "a " * (n - b))
        for n, a, b in zip(words, after, before, strict=True)
    )
    for name, errors in (("wer", after), ("wer_change", after - before)):
        low, high = stats.bootstrap(
            (errors, words),
            lambda e, w, axis: 100 * e.sum(axis) / w.sum(axis),
            paired=True,
            method="percentile",
            rng=1,
        ).confidence_interval
        interval = (found[f"{name}_low"], found[f"{name}_high"])
        assert interval == pytest.approx((low, high), abs=0.06 * (high - low))


def test_normalization_follows_the_language():
    english = normalizer(None, {"colour": "color"})
    assert english(" Mr. Bell's twenty one COLOUR, um. ") == "mister bell is 21 color"
    found = count_errors("THE COLOUR", "The color.", None, english)
    assert (found["wer"], found["reference"], found["transcript"]) == (
        0,
        "THE COLOUR",
        "The color.",
    )
    assert normalizer("<|en|>", {}).name == normalizer("English", {}).name != english.name
    assert normalizer("fr")("L'été, twenty!") == "l été twenty"
    assert normalizer("zh")("你好。") == "你 好"


def test_every_name_of_a_language_selects_the_normalizer_of_its_code():
    others = {"zh-CN": "zh", "cmn": "zh", "ja_JP": "ja", "<|th|>": "th", "en-GB": "en"}
    for name, code in (TO_LANGUAGE_CODE | others).items():
        assert normalizer(name.title(), {}).name == normalizer(code, {}).name
    assert all(normalizer(name).is_by_character for name in ("mandarin", "burmese", "cantonese"))


@pytest.mark.parametrize(
    ("language", "truth", "heard", "words", "characters"),
    [
        ("mandarin", "我们明天去北京。", "我们今天去北京", (1, 7), (1, 7)),
        ("hindi", "दिल मिला।", "दाल मेला", (2, 2), (2, 8)),
        ("tamil", "கல்", "கால்", (1, 1), (1, 3)),
        ("thai", "ดี มาก", "ดูมาก", (1, 5), (1, 5)),
        ("yoruba", "\u1ecdk\u1ecd\u0301", "\u1ecdk\u1ecd\u0300", (1, 1), (1, 4)),
        ("vietnamese", "Vie\u0323\u0302t!", "vi\u1ec7t", (0, 1), (0, 4)),
        ("turkish", "\u0130yi \u2764\ufe0f", "iyi", (0, 1), (0, 3)),
    ],
)
def test_marks_and_characters_count(language, truth, heard, words, characters):
    found = summarize_errors([count_errors(truth, heard, None, normalizer(language))])
    expected = [100 * errors / count for errors, count in (words, characters)]
    assert [found["wer"], found["cer"]] == pytest.approx(expected)


@given(st.text("aZéßЖ1 .,'-$()[]<>½"))
def test_text_without_marks_is_normalized_as_whisper_does(text):
    assert normalizer("de")(text).split() == BasicTextNormalizer()(text).split()


@pytest.mark.parametrize(("language", "text"), [(None, "दिल मिला"), ("fr", "我们明天")])
def test_a_normalizer_that_does_not_suit_the_script_is_told(language, text):
    with pytest.warns(QuantlabWarning, match="set `language`"):
        normalizer(language, {}).warn_if_unsuited([text])


def test_the_standard_spellings_are_fetched_or_their_absence_is_told(tmp_path, monkeypatch):
    table = tmp_path / "normalizer.json"
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: table)
    with pytest.warns(QuantlabWarning, match="British spellings count as errors"):
        assert normalizer("en").name == "whisper-english (no spellings)"
    table.write_text('{"grey": "gray"}')
    assert normalizer("en")("Grey") == "gray"
