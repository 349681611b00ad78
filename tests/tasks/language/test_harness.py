"""lm-eval on a package, against the same requests answered by transformers."""

import json
from pathlib import Path
from types import SimpleNamespace

import lm_eval
import numpy as np
import pytest
import torch
import transformers
from language_models import LENGTH, byte_tokenizer, load_source, random_text, save_beginning
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from run_files import read_csv, write_recipe
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import quantlab
from quantlab.runs import language
from quantlab.runs.recipe.sweeps import load_sweep
from quantlab.support.errors import InputError, QuantlabWarning
from quantlab.tasks.language import harness
from quantlab.tasks.language.text_model import Words

pytestmark = pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")

ROWS = [{"q": f"{i} and {i % 3}:", "options": ["a", "b", "no c"], "right": i % 3} for i in range(9)]


@pytest.fixture(scope="module", autouse=True)
def private_datasets(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path_factory.mktemp("datasets"))
        patch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
        yield


@pytest.fixture(scope="module")
def likelihood(llama):
    """Of a text's last `count` bytes, which are its tokens, and whether all are the likeliest."""
    source = load_source(llama)

    def call(text, count):
        tokens = torch.tensor(byte_tokenizer()(text)["input_ids"][-LENGTH - 1 :])
        with torch.no_grad():
            rows = source(tokens[None, :-1]).logits[0, -count:].log_softmax(-1)
        total = rows.gather(1, tokens[-count:, None]).sum().item()
        return total, rows.argmax(1).equal(tokens[-count:])

    return call


@pytest.fixture(scope="module")
def quiz(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quiz")
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    return write_recipe(
        folder / "quiz.yaml",
        task="quiz",
        dataset_path="json",
        dataset_kwargs={"data_files": {"test": folder / "rows.jsonl"}},
        test_split="test",
        output_type="multiple_choice",
        doc_to_text="q",
        doc_to_choice="options",
        doc_to_target="right",
        metric_list=[{"metric": "acc"}],
    )


def accuracy(likelihood, rows):
    def pick(row):
        scores = [likelihood(f"{row['q']} {o}", len(o.encode()) + 1)[0] for o in row["options"]]
        return scores.index(max(scores))

    return sum(pick(row) == row["right"] for row in rows) / len(rows)


def ask(model, kind, *requests):
    return getattr(model, kind)([Instance(kind, {}, arguments, 0) for arguments in requests])


def test_likelihoods_are_those_of_transformers(llama_package, likelihood, tmp_path):
    save_beginning(tmp_path, "^ $A")
    model, long = quantlab.harness_model(llama_package, tmp_path), random_text(0, 2)
    assert isinstance(model, LM)
    texts = (f"^{a}{chr(b)}" for a in "abcdefgh" for b in range(97, 123))
    _, start, likeliest = next(text for text in texts if likelihood(text, 1)[1])
    pairs = [("a cat ", "sat"), ("", "so"), (start, "?"), (start, likeliest), (long, " end")]
    with pytest.warns(QuantlabWarning, match="1 of lm-eval's 5 requests were cut"):
        found = ask(model, "loglikelihood", *pairs)
    for (context, rest), (total, is_greedy) in zip(pairs, found, strict=True):
        own = likelihood(f"^{context}{rest}", len(rest) + context.endswith(" "))
        assert (total, is_greedy) == (pytest.approx(own[0], abs=0.02), own[1])
    with pytest.raises(InputError, match="longer --length"):
        ask(model, "loglikelihood", ("a", long))

    # Every token is scored once, and the last window reaches back to be full.
    text = f"^^{long}"
    windows = [(text[:33], 32), (text[:65], 32), (text, len(text) - 65)]
    total = sum(likelihood(*window)[0] for window in windows)
    assert ask(model, "loglikelihood_rolling", (long,)) == [pytest.approx(total, rel=1e-3)]


def test_generation_stops_at_the_first_text_that_is_waited_for(llama, llama_package):
    model, tokenizer = quantlab.harness_model(llama_package), byte_tokenizer()
    prompt = torch.tensor([tokenizer("the end of")["input_ids"]])
    text = tokenizer.decode(load_source(llama).generate(prompt, max_new_tokens=12)[0, 10:])
    stop = next(c for c in reversed(text) if c.isascii())
    requests = [("the end of", {"until": until, "max_gen_toks": 12}) for until in ([], stop)]
    assert ask(model, "generate_until", *requests) == [text, text.partition(stop)[0]]
    with pytest.raises(InputError, match="`num_beams`"):
        ask(model, "generate_until", ("a", {"num_beams": 4}))


@pytest.fixture
def reciter(tmp_path):
    """It writes `b <stop> a b` after any prompt. Its tokenizer drops a text's first space."""
    backend = Tokenizer(models.WordLevel({"▁a": 0, "▁b": 1, "?": 2}, "?"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.add_special_tokens(["<stop>"])
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)

    def start():
        rows = iter(torch.eye(4)[[1, 3, 0, 1]])
        return lambda _: next(rows)

    model = SimpleNamespace(words=Words(str(tmp_path)), length=9, start=start)
    return harness.as_harness_model(model, "reciter")


def test_answers_are_read_alone_and_may_end_at_a_special_token(reciter):
    requests = [("a", {"until": until, "max_gen_toks": 4}) for until in ([], " ", "<stop>")]
    assert ask(reciter, "generate_until", *requests) == ["b a b", "b", "b"]


def test_no_option_of_generation_is_ignored(reciter, quiz, tmp_path):
    idle = {"max_gen_toks": 1, "do_sample": False, "top_p": 0.9, "num_beams": 1}
    assert ask(reciter, "generate_until", ("a", idle)) == ["b"]
    for asked in ({"min_new_tokens": 3}, {"max_length": 5}, {"top_p": 0.9, "temperature": 1}):
        keys = {"output_type": "generate_until", "generation_kwargs": asked}
        task = write_recipe(tmp_path / "writes.yaml", include=quiz, **keys)
        with pytest.raises(InputError, match=f"generates with `{next(iter(asked))}`"):
            harness.load_harness([str(task)])


def test_a_choice_that_adds_no_token_is_refused(reciter):
    with pytest.raises(InputError, match="'y', which adds no token"):
        ask(reciter, "loglikelihood", ("a x", "y"))


def test_a_score_may_be_any_kind_of_number(monkeypatch):
    found = {"results": {"t": {"f1,none": np.float32(0.5)}}, "n-samples": {}}
    monkeypatch.setattr("lm_eval.evaluator.evaluate", lambda *_, **__: found)
    monkeypatch.setattr(harness, "as_harness_model", lambda *_: None)
    columns = harness.Harness({"tasks": {}}, None).score(SimpleNamespace(length=9), "")
    assert columns["harness.t.f1"] == 0.5


def test_a_source_is_converted_for_the_context_that_is_asked_for(llama, monkeypatch):
    monkeypatch.setattr(language, "_LENGTH", 8)
    assert language.Opening(str(llama), context=LENGTH).models()[0].length == LENGTH


def test_the_model_goes_into_lm_evals_own_function(llama_package, quiz, likelihood, monkeypatch):
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)  # It takes seconds.
    manager = lm_eval.tasks.TaskManager(include_path=quiz.parent, include_defaults=False)
    model = quantlab.harness_model(llama_package)
    found = lm_eval.simple_evaluate(model, tasks=["quiz"], task_manager=manager)
    assert found["results"]["quiz"]["acc,none"] == accuracy(likelihood, ROWS)


def test_lambada_and_arc_are_read_from_local_copies(
    shared, llama_package, likelihood, cli, monkeypatch, tmp_path
):
    # The tiny model's window holds only short answers.
    (folder := tmp_path / "benchmarks").mkdir()
    rows = {}
    for name in ("lambada_openai", "arc_easy"):
        lines = (shared / f"data/benchmarks/{name}.jsonl").read_text().splitlines()[:60]
        rows[name] = [r for r in map(json.loads, lines) if len("".join(r.get("choices", ""))) < 40]
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows[name])))
    monkeypatch.setenv("QUANTLAB_DATA", str(tmp_path))
    flags = "--harness", "lambada_openai, arc_easy", "--samples", 6, "--json"
    found = json.loads(cli("eval", llama_package, *flags)[1])
    totals = [
        likelihood(f"{row['context']} {row['continuation']}", len(row["continuation"]) + 1)[0]
        for row in rows["lambada_openai"][:6]
    ]
    perplexity = torch.tensor(totals).double().mean().neg().exp().item()
    assert found["harness.lambada_openai.perplexity"] == pytest.approx(perplexity, rel=0.02)
    questions = [
        {"q": f"{row['query']}\nAnswer:", "options": row["choices"], "right": row["gold"]}
        for row in rows["arc_easy"][:6]
    ]
    assert found["harness.arc_easy.acc"] == accuracy(likelihood, questions)
    assert (found["harness.arc_easy.samples"], found["harness_context"]) == (6, LENGTH)
    assert "were cut to the model's window" in found["warnings"][0]


def test_eval_shows_the_reference_beside_the_model(llama_package, quiz, texts, cli, likelihood):
    flags = "--harness", quiz, "--reference", llama_package, "--data", texts / "test.txt"
    status, printed, _ = cli("eval", llama_package, *flags, "--samples", 2)
    (line,) = (line for line in printed.splitlines() if "quiz: acc" in line)
    assert (status, line.count(f"{accuracy(likelihood, ROWS):#.4g} ±")) == (0, 2)
    assert "perplexity" in printed


@pytest.mark.parametrize("has_data", [False, True])
def test_a_run_has_the_scores_of_each_variant(has_data, llama_package, quiz, texts, likelihood):
    data = {"data": texts / "test.txt"} if has_data else {}
    recipe = write_recipe(
        quiz.parent / f"{has_data}.yaml",
        model=llama_package,
        evaluate=data | {"harness": [quiz.name], "samples": 4},
        baselines=["int4"],
    )
    out = quantlab.run(recipe, recipe.with_suffix("")).folder
    rows, count = read_csv(out / "results.csv", "variant"), len(ROWS) if has_data else 4
    assert {row["harness.quiz.samples"] for row in rows.values()} == {str(count)}
    assert float(rows["float"]["harness.quiz.acc"]) == pytest.approx(
        accuracy(likelihood, ROWS[:count])
    )
    assert (len(rows), "perplexity" in rows["float"]) == (3, has_data)
    page = (out / "report.html").read_text()
    assert "Scores from lm-eval" in page
    assert "was not measured" not in page
    assert (out / "tokenizer.json").exists()
    assert not load_sweep(out / "recipe.yaml").values


def test_a_changed_task_has_another_digest(quiz):
    settings = [{}, {}, {"samples": 2}, {"fewshot": 1}]
    digests = [harness.load_harness([str(quiz)], **own).digest for own in settings]
    assert (digests[0], len(set(digests))) == (digests[1], 3)


def test_a_task_with_functions_keeps_its_digest(quiz, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    first, second = (tmp_path / name for name in "ab")
    for folder in (first, second):
        folder.mkdir()
        (folder / "own.py").write_text("def same(docs):\n    return docs\n")
        (folder / "t.yaml").write_text(f"include: {quiz}\nprocess_docs: !function own.same\n")
    loaded = [harness.load_harness([name]) for name in ("~/a/t.yaml", str(second / "t.yaml"))]
    assert loaded[0].digest == loaded[1].digest


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "give --data"),
        (["--harness", "a,"], "an empty name"),
        (["--harness", "absent.yaml"], "does not exist"),
        (["--harness", "broken.yaml"], "lm-eval cannot load broken.yaml"),
        (["--harness", "a", "--split", "test"], "--split is for --data"),
        (["--data", "a.txt", "--fewshot", 1], "--fewshot is for --harness"),
    ],
)
def test_bad_flags_get_one_message(flags, message, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("broken.yaml").write_text("- 1")
    status, _, errors = cli("eval", "model.mlpackage", *flags)
    assert (status, message in errors) == (2, True)


def test_what_cannot_work_is_refused_before_the_run(quiz, llama_package, tmp_path, monkeypatch):
    def run(**keys):
        quantlab.run(write_recipe(tmp_path / "r.yaml", model=llama_package, **keys), tmp_path / "o")

    with pytest.raises(InputError, match="needs a language model"):
        run(task="embedding", evaluate={"harness": quiz})
    with pytest.raises(InputError, match="`context` applies to data"):
        run(evaluate={"harness": quiz, "context": 8})
    unsafe = write_recipe(tmp_path / "code.yaml", include=quiz, unsafe_code=True)
    with pytest.raises(InputError, match="runs code that the model writes"):
        run(evaluate={"harness": unsafe})
    monkeypatch.setattr(harness, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"pip install 'quantlab\[harness\]'"):
        run(evaluate={"harness": quiz})
    assert not (tmp_path / "o").exists()
