"""Encoder-decoder text, against the loss that transformers computes."""

import copy
import json
import math
import shutil

import numpy as np
import pytest
import torch
import transformers
from encoder_models import WORDS
from run_files import read_csv, write_recipe

import quantlab
from quantlab.runs.evaluate import evaluate
from quantlab.support.errors import InputError
from quantlab.tasks.data.source import DataSource
from quantlab.tasks.seq2seq.seq2seq import TextToText

T5, BART = "T5ForConditionalGeneration", "BartForConditionalGeneration"


def pairs(path, seed, count):
    generator = np.random.default_rng(seed)
    rows = [
        {
            key: " ".join(generator.choice(WORDS, generator.integers(1, 12)))
            for key in ("input", "target")
        }
        for _ in range(count)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def teacher_forced(model, folder, rows, prompt=""):
    """Each pair's log-probabilities, and the mean loss of all the targets' tokens."""
    tokenizer, results = transformers.AutoTokenizer.from_pretrained(folder), []
    for row in rows:
        own = tokenizer(prompt + row["input"], text_target=row["target"], return_tensors="pt")
        with torch.no_grad():
            results.append(model(input_ids=own.input_ids, labels=own.labels))
    logits = torch.cat([result.logits[0] for result in results])
    loss = sum(result.loss.item() * result.logits.shape[1] for result in results) / len(logits)
    return logits.log_softmax(-1), loss


@pytest.mark.parametrize("name", [T5, BART], ids=["flexible", "padded"])
def test_perplexity_is_that_of_transformers(name, architecture, tmp_path):
    model, folder, package = architecture(name)
    logits, loss = teacher_forced(model, folder, pairs(tmp_path / "a.jsonl", 0, 6), "w7 ")
    row = evaluate(str(package.path), DataSource(str(tmp_path / "a.jsonl")), prompt="w7 ")
    assert (row["task"], row["tokens"], row["prompt"]) == ("text-to-text", len(logits), "w7 ")
    assert row["perplexity"] == pytest.approx(math.exp(loss), rel=1e-3)


def test_the_decoder_starts_as_in_training_or_the_model_is_refused(architecture, tmp_path):
    model, folder, package = architecture(T5)
    own, data = shutil.copytree(folder, tmp_path / "own"), DataSource(str(tmp_path / "a.jsonl"))
    _, loss = teacher_forced(model, folder, pairs(data.path, 0, 3))

    def perplexity(start, first):
        config = json.loads((own / "config.json").read_text()) | {"decoder_start_token_id": start}
        (own / "config.json").write_text(json.dumps(config))
        (own / "generation_config.json").write_text(json.dumps({"bos_token_id": first}))
        return evaluate(str(package.path), data, tokenizer=str(own))["perplexity"]

    assert perplexity(0, 2) == perplexity(None, 0) == pytest.approx(math.exp(loss), rel=1e-3)
    with pytest.raises(InputError, match="set `decoder_start_token_id`"):
        perplexity(None, None)


def test_a_tokenizer_with_no_language_for_targets_warns_or_is_refused(architecture, tmp_path):
    task = TextToText(quantlab.load(architecture(BART)[2].path), None)
    pairs(tmp_path / "a.jsonl", 0, 1)
    encoder, data = task._encoder, task.read(DataSource(str(tmp_path / "a.jsonl")), "evaluation")
    encoder.tokenizer.src_lang = "eng_Latn"
    with pytest.warns(quantlab.QuantlabWarning, match="both marked as the language eng_Latn"):
        task.check(data)
    encoder.tokenizer = lambda **_: {}[None]
    with pytest.raises(InputError, match="tgt_lang"):
        encoder.target("w1")


def test_kl_is_a_mean_over_the_targets_tokens(architecture, tmp_path):
    model, folder, package = architecture(BART)
    rows, other = pairs(tmp_path / "a.jsonl", 1, 5), copy.deepcopy(model)
    other.final_logits_bias += (shift := torch.linspace(0, 1, model.config.vocab_size))
    (p, _), (q, _) = (teacher_forced(own, folder, rows) for own in (model, other))
    task = TextToText(loaded := quantlab.load(package.path), None)
    measures = []
    for sample in task.read(DataSource(str(tmp_path / "a.jsonl")), "evaluation").samples:
        theirs = task.runner(loaded).run(sample)
        measures.append(task.measure(sample, {"logits": theirs["logits"] + shift}, theirs))
    expected = (p.exp() * (p - q)).sum(1).mean().item()
    assert task.summarize(measures)["kl"] == pytest.approx(expected, rel=1e-3)


def test_a_run_calibrates_on_plain_text(architecture, tmp_path):
    rows = pairs(tmp_path / "a.jsonl", 2, 40)
    (tmp_path / "plain.txt").write_text("\n".join(f"{r['target']} {r['input']}" for r in rows))
    keys = {
        "model": architecture(BART)[2].path,
        "calibration": {"data": tmp_path / "plain.txt", "samples": 16},
        "quantize": {"scheme": "int4", "method": "gptq"},
        "evaluate": {"data": tmp_path / "a.jsonl", "samples": 4},
    }
    with pytest.warns(quantlab.QuantlabWarning, match="second half"):
        result = quantlab.run(write_recipe(tmp_path / "my.yaml", **keys), out=tmp_path / "run")
    assert 0 < result.rows["quantized"]["kl"] < 0.1
    assert "gptq" in {row["method"] for row in read_csv(tmp_path / "run/layers.csv")}


def test_a_table_with_no_target_and_a_model_with_no_decoder_are_refused(architecture, tmp_path):
    (tmp_path / "a.csv").write_text("source,german\nw1 w2,w3 w4\n")
    with pytest.raises(InputError, match=r"columns\.target"):
        evaluate(str(architecture(BART)[2].path), DataSource(str(tmp_path / "a.csv")))
    with pytest.raises(InputError, match="decoder_input_ids to logits"):
        TextToText(quantlab.load(architecture("BertForQuestionAnswering")[2].path), None)
