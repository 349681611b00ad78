"""A speech model's float packages against transformers: word error rate and time.

Both take each utterance in turn, from its file to its scored transcript. transformers' WER is
counted by jiwer directly, with none of quantlab's code.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jiwer
import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

from quantlab.convert import open_model
from quantlab.data.audio import read_utterances
from quantlab.data.source import DataSource
from quantlab.runtime.model import Model
from quantlab.tasks import TASKS

RATE = 16_000


def transformers_recognizer(name: str, is_whisper: bool) -> Callable[[np.ndarray], str]:
    processor = transformers.AutoProcessor.from_pretrained(name)
    kind = transformers.AutoModelForSpeechSeq2Seq if is_whisper else transformers.AutoModelForCTC
    model = kind.from_pretrained(name, dtype=torch.float32).eval()

    def ctc(audio: np.ndarray) -> str:
        logits = model(**processor(audio, sampling_rate=RATE, return_tensors="pt")).logits
        return processor.decode(logits[0].argmax(-1))

    def whisper(audio: np.ndarray) -> str:
        # Past 30 s, transformers moves its window by the timestamps that the model predicts.
        is_long = len(audio) > processor.feature_extractor.n_samples
        padding = {"truncation": False, "padding": "longest"} if is_long else {}
        inputs = processor(
            audio, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **padding
        )
        is_multilingual = model.generation_config.is_multilingual
        prompt = {"language": "en", "task": "transcribe"} if is_multilingual else {}
        tokens = model.generate(**inputs, **prompt, return_timestamps=is_long, num_beams=1)
        return processor.decode(tokens[0], skip_special_tokens=True)

    return whisper if is_whisper else ctc


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="openai/whisper-tiny")
    parser.add_argument("--data", default="librispeech-dev")
    parser.add_argument("--samples", type=int, help="all by default")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()

    model, source = Model(open_model(options.model), device="cpu"), DataSource(options.data)
    task = TASKS["speech"](model, None)
    runner, data = task.runner(model), task.read(source, "evaluation").take(options.samples)
    utterances = {u.name: u for u in read_utterances(source, "evaluation").utterances}
    recognize = transformers_recognizer(options.model, bool(model.parts))
    spellings = Path(hf_hub_download("openai/whisper-tiny", "normalizer.json")).read_text()
    normalize = EnglishTextNormalizer(json.loads(spellings))

    measures, truths, heard = [], [], []
    seconds = {"quantlab": np.zeros(2), "transformers": np.zeros(2)}

    def now() -> np.ndarray:
        return np.array([time.process_time(), time.perf_counter()])

    with tempfile.TemporaryDirectory() as cache, torch.inference_mode():
        os.environ["QUANTLAB_CACHE"] = cache  # Transcripts from earlier runs must not be reused.
        for sample in data.samples:
            utterance, start = utterances[sample.name], now()
            measures.append(task.measure(sample, runner.run(sample), None))
            middle = now()
            heard.append(normalize(recognize(utterance.load(RATE))))
            truths.append(normalize(utterance.transcript))
            seconds["quantlab"] += middle - start
            seconds["transformers"] += now() - middle

    ours = task.summarize(measures)
    rates = {"quantlab": ours["wer"], "transformers": 100 * jiwer.wer(truths, heard)}
    print(f"{options.model}: {len(measures)} utterances, {ours['words']} words of {data.name}")
    for name, (cpu, wall) in seconds.items():
        print(f"{name:>12}: WER {rates[name]:.3f}, {cpu:.1f} CPU s, {wall:.1f} s")
    threads = torch.get_num_threads()
    cpu, wall = seconds["quantlab"] / seconds["transformers"]
    print(f"time ratio: {cpu:.2f} by CPU, {wall:.2f} by the clock; threads: {threads}")
    differing = [
        sample.name
        for sample, own, theirs in zip(data.samples, measures, heard, strict=True)
        if normalize(own["transcript"]).split() != theirs.split()
    ]
    print(f"transcripts that differ: {', '.join(differing) or 'none'}")


if __name__ == "__main__":
    main()
