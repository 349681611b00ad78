"""Tokenizing in pieces, against one call on the whole text."""

import random
from functools import cache, partial

import numpy as np
import pytest
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

from quantlab.support.errors import InputError
from quantlab.tasks.data.body import BREAK, spooled
from quantlab.tasks.data.text import Text
from quantlab.tasks.language import tokens
from quantlab.tasks.language.tokens import Tokens

ATOMS = [
    *[
        "the",
        " the",
        " a",
        "a",
        "ab",
        "'s",
        "É",
        "e\u0301",
        "日本",
        "。",
        "🙂",
        "12",
        "7",
        "-",
        ".",
    ],
    *[" ", " ", " ", "\n", "\t", "\n ", "<e>", "<", "\u00a0", "▁"],
]
WORDS = (
    r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
KINDS = {
    "gpt2": (models.BPE, None, pre.ByteLevel(add_prefix_space=False)),
    "prefix space": (models.BPE, normalizers.NFC(), pre.ByteLevel(add_prefix_space=True)),
    "llama3": (
        models.BPE,
        None,
        pre.Sequence([pre.Split(Regex(WORDS), "isolated"), pre.ByteLevel(False, use_regex=False)]),
    ),
    "llama2": (
        models.BPE,
        normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
        None,
    ),
    "mistral": (models.BPE, None, pre.Metaspace(prepend_scheme="first", split=False)),
    "unigram": (
        models.Unigram,
        normalizers.Sequence(
            [normalizers.NFKC(), normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")]
        ),
        pre.Metaspace(),
    ),
}


def mixed_text(seed, count, longest_run):
    rng = random.Random(seed)
    runs = (rng.randint(1, longest_run) if rng.random() < 0.03 else 1 for _ in range(count))
    return "".join(rng.choice(ATOMS) * run for run in runs)


@cache
def trained(kind):
    if kind == "python":
        return transformers.ByT5Tokenizer(extra_ids=0)
    model, normalizer, splitter = KINDS[kind]
    backend = Tokenizer(model())
    backend.normalizer, backend.pre_tokenizer = normalizer, splitter
    options = {"vocab_size": 300, "special_tokens": ["<s>", "</s>"], "show_progress": False}
    unigram = partial(trainers.UnigramTrainer, unk_token="</s>")
    trainer = trainers.BpeTrainer if model is models.BPE else unigram
    backend.train_from_iterator([mixed_text(n, 100, 12) for n in range(60)], trainer(**options))
    backend.add_special_tokens([AddedToken("<e>", lstrip=True, rstrip=True)])
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.fixture
def short_pieces(monkeypatch):
    monkeypatch.setattr(tokens, "_PIECE", 128)
    monkeypatch.setattr(tokens, "_OVERLAP", 16)
    monkeypatch.setattr(tokens, "_LONGEST_WORD", 1024)
    monkeypatch.setattr(tokens, "_LONGEST_PIECE", 4096)
    monkeypatch.setattr("quantlab.tasks.data.body.BLOCK", 101)


def in_pieces(text, tokenizer, adds_special=True):
    pieces = list(Tokens(Text("a.txt", spooled([text])), tokenizer, adds_special).whole())
    return np.concatenate(pieces).tolist(), max(map(len, pieces))


@pytest.mark.parametrize("kind", [*KINDS, "python"])
def test_any_text_gets_the_tokens_of_one_call(kind, short_pieces):
    tokenizer = trained(kind)
    for seed in range(12):
        text, adds = mixed_text(seed, 1000, (1, 30, 150)[seed % 3]), seed % 2 == 0
        found, longest = in_pieces(text, tokenizer, adds)
        assert found == tokenizer(text, add_special_tokens=adds)["input_ids"], seed
        assert longest < len(found) * 0.6


@pytest.mark.parametrize("kind", ["gpt2", "llama3", "llama2"])
@pytest.mark.parametrize("unit", ["a", "7", "日本。", "ab-12"])
def test_a_text_with_no_spaces_is_cut_too(kind, unit, short_pieces):
    text = "the" + unit * (20_000 // len(unit))
    assert in_pieces(text, trained(kind))[0] == trained(kind)(text)["input_ids"]


def test_a_cut_is_undone_if_distant_text_changes_what_precedes_it(short_pieces):
    def far_sighted(text, add_special_tokens):
        """A letter's token tells whether a `!` follows within 60 characters."""
        return {"input_ids": [ord(c) + 999 * ("!" in text[i : i + 60]) for i, c in enumerate(text)]}

    for place in range(130, 300, 7):
        text = ("ab " * 100)[:place] + "!" + "ab " * 200
        assert in_pieces(text, far_sighted, False)[0] == far_sighted(text, False)["input_ids"]


def test_passages_are_tokenized_apart(short_pieces):
    tokenizer, passages = trained("llama2"), [mixed_text(n, n * 70, 5) for n in range(6)]
    expected = [t for p in passages for t in tokenizer(p, add_special_tokens=False)["input_ids"]]
    assert in_pieces(BREAK.join(passages), tokenizer, False)[0] == expected


def test_a_stretch_that_cannot_be_cut_is_refused(short_pieces):
    with pytest.raises(InputError, match=r"a\.txt cannot be tokenized in pieces"):
        in_pieces("a" + " " * 20_000, trained("gpt2"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama3", "mistral"])
def test_real_text_in_pieces_of_the_real_size(kind, shared):
    text = "".join(file.read_text() for file in sorted((shared / "data/texts").iterdir()))[:400_000]
    found, longest = in_pieces(text, trained(kind))
    assert found == trained(kind)(text)["input_ids"]
    assert longest < len(found) / 4
