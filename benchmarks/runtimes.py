"""Packages in the Swift runtimes' layouts, called as those runtimes call them.

`swift` compares perplexity with the prefill layout's: each window is a prompt and then single
tokens. `whisperkit` compares the word error rate with transformers', on one set of caches that is
never cleared. A model is a hub id or a folder, and `--package` a run's output to replay instead.
"""

import argparse
import json
import sys
from pathlib import Path

import jiwer
import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from speech import RATE, transformers_recognizer
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

import quantlab
from quantlab.models.convert import DEFAULT_LENGTH, SWIFT, WHISPERKIT, open_model
from quantlab.runtime.model import Model
from quantlab.tasks.data.audio import read_utterances
from quantlab.tasks.data.source import DataSource
from quantlab.tasks.language.causal_lm import CausalLm
from quantlab.tasks.score import score
from quantlab.tasks.speech.whisper_prompt import load_prompt

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from swift_callers import WHISPERKIT_MODELS, SwiftTransformers, WhisperKit


def swift(options: argparse.Namespace) -> None:
    prefill = Model(open_model(options.model, length=options.length), device="cpu")
    task = CausalLm(prefill, None)
    # With no beginning-of-text token, every token but a window's first is scored.
    data = task.read(DataSource(options.data, bos=False), "evaluation").take(options.samples)
    theirs = score(task, {"": task.runner(prefill)}, None, data)[""]["perplexity"]
    prefill.release_constants()

    path = options.package or open_model(options.model, layout=SWIFT, length=options.length).path
    model, losses = quantlab.load(path, precision=options.precision, device="cpu"), []
    for sample in data.samples:
        (tokens,) = (array.ravel().tolist() for array in sample.load().values())
        logits = SwiftTransformers(model).logits(tokens[:-1], len(tokens) - 1 - options.steps)
        loss = torch.nn.functional.cross_entropy(torch.tensor(logits), torch.tensor(tokens[1:]))
        losses.append(loss.item())
    ours = np.exp(np.mean(losses))
    print(
        f"{len(losses)} windows of {options.length}, each ending in {options.steps} single tokens"
    )
    print(f"perplexity: prefill {theirs:.4f}, replayed {ours:.4f} ({ours / theirs - 1:+.3%})")


def whisperkit(options: argparse.Namespace) -> None:
    folder = Path(options.package or open_model(options.model, layout=WHISPERKIT).path)
    paths = (folder / f"{name}.mlpackage" for name in WHISPERKIT_MODELS)
    models = [quantlab.load(path, precision=options.precision, device="cpu") for path in paths]
    caller = WhisperKit(*models, models[-1].inputs["key_cache"].shape)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    prompt = load_prompt(options.model, tokenizer, None)
    recognize = transformers_recognizer(options.model, is_whisper=True)
    spellings = Path(hf_hub_download("openai/whisper-tiny", "normalizer.json")).read_text()
    normalize = EnglishTextNormalizer(json.loads(spellings))

    # Longer audio would test how each side cuts it, and not the models.
    everything = read_utterances(DataSource(options.data), "evaluation").utterances
    short = [utterance for utterance in everything if utterance.seconds <= caller.window / RATE]
    chosen = np.linspace(0, len(short) - 1, min(options.samples or len(short), len(short)))
    truths, ours, theirs = [], [], []
    for utterance in (short[round(index)] for index in chosen):
        audio = utterance.load(RATE)
        tokens = caller.transcribe(
            audio, prompt.tokens, prompt.end, prompt.suppressed, prompt.suppressed_first
        )
        ours.append(normalize(tokenizer.decode(tokens, skip_special_tokens=True)))
        with torch.inference_mode():
            theirs.append(normalize(recognize(audio)))
        truths.append(normalize(utterance.transcript))
    replayed, source = (100 * jiwer.wer(truths, heard) for heard in (ours, theirs))
    differing = sum(a.split() != b.split() for a, b in zip(ours, theirs, strict=True))
    print(f"{len(truths)} utterances; {len(everything) - len(short)} over 30 s are left out")
    print(f"WER: transformers {source:.3f}, replayed {replayed:.3f} ({replayed - source:+.3f})")
    print(f"transcripts that differ: {differing}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    defaults = {swift: ("wikitext2-test", 8), whisperkit: ("librispeech-dev", None)}
    for function, (data, samples) in defaults.items():
        command = commands.add_parser(function.__name__)
        command.set_defaults(run=function)
        command.add_argument("model")
        command.add_argument("--package", help="by default, the model's float conversion")
        command.add_argument("--data", default=data)
        command.add_argument("--samples", type=int, default=samples)
        command.add_argument("--precision", default="fp32", choices=["fp32", "fp16"])
        if function is swift:
            command.add_argument("--length", type=int, default=DEFAULT_LENGTH)
            command.add_argument("--steps", type=int, default=64, help="single tokens a window")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    options.run(options)


if __name__ == "__main__":
    main()
