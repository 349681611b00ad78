"""A speech recipe's float packages against transformers: word error rate and CPU time.

The recipe runs from an empty cache, and then transformers takes the same utterances. Each is timed
from the file to the scored transcript. transformers' WER is counted by jiwer directly.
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

import quantlab
from quantlab.tasks.data.audio import read_utterances
from quantlab.tasks.data.source import DataSource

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
    parser.add_argument("recipe", help="whisper-tiny-8bit or wav2vec2-8bit")
    parser.add_argument("--out", type=Path, help="the run's folder; runs/RECIPE by default")
    parser.add_argument("--samples", type=int, help="all by default")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()

    overrides = {"device": "cpu", "evaluate.samples": options.samples}
    with tempfile.TemporaryDirectory() as cache:
        os.environ["QUANTLAB_CACHE"] = cache  # Transcripts from earlier runs must not be reused.
        result = quantlab.run(options.recipe, options.out, overrides=overrides)
    for variant, row in result.rows.items():
        print(f"{variant} ({row['schemes']}): WER {row['wer']:.3f}", flush=True)

    row, ours = result.rows["float"], [s for s in result.samples if s["variant"] == "float"]
    corpus = read_utterances(DataSource(row["data"]), "evaluation")
    utterances = {utterance.name: utterance for utterance in corpus.utterances}
    recognize = transformers_recognizer(row["model"], is_whisper=result.package == result.folder)
    spellings = Path(hf_hub_download("openai/whisper-tiny", "normalizer.json")).read_text()
    normalize = EnglishTextNormalizer(json.loads(spellings))
    truths, heard, start = [], [], time.process_time()
    with torch.inference_mode():
        for utterance in (utterances[sample["sample"]] for sample in ours):
            heard.append(normalize(recognize(utterance.load(RATE))))
            truths.append(normalize(utterance.transcript))
    theirs, own = time.process_time() - start, sum(sample["cpu_seconds"] for sample in ours)

    print(f"transformers: WER {100 * jiwer.wer(truths, heard):.3f} on {len(ours)} utterances")
    print(f"CPU time: {own:.1f} s against {theirs:.1f} s, a ratio of {own / theirs:.2f}")
    differing = [
        sample["sample"]
        for sample, text in zip(ours, heard, strict=True)
        if normalize(sample["transcript"]).split() != text.split()
    ]
    print(f"transcripts that differ: {', '.join(differing) or 'none'}")


if __name__ == "__main__":
    main()
