"""Whisper (Radford et al. 2022): greedy transcripts, and logits along a transcript that is known.

Logits always follow the float model's own transcript. A data set's may be missing, or written in
a style that Whisper never produces, such as LibriSpeech's capitals.
"""

import json
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import astuple
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from quantlab.mil.program import Op
from quantlab.runtime.executor import Weights
from quantlab.runtime.model import Model
from quantlab.support import progress
from quantlab.support.cache import cached, fingerprint, reading
from quantlab.support.errors import InputError
from quantlab.tasks.data.audio import Utterance
from quantlab.tasks.data.samples import Sample, array_digest
from quantlab.tasks.decoding.decoder import Given
from quantlab.tasks.metrics import NonFiniteOutputError, other_reference
from quantlab.tasks.names import Names
from quantlab.tasks.preprocessors import load_feature_extractor
from quantlab.tasks.runner import Outputs, Recorder
from quantlab.tasks.speech.encoder_decoder import EncoderDecoder
from quantlab.tasks.speech.whisper_prompt import load_prompt
from quantlab.tasks.tokenizer import load_tokenizer

_VERSION = 1
"""Part of the cache key: raise it when the same model and audio would give other tokens."""

_PAUSES_PER_CHUNK = 150
"""A cut goes in the quietest stretch of this share of a chunk: 0.2 s of Whisper's 30."""

Transcript = list[list[int]]
"""Each chunk's tokens after the prompt, up to and with the end token if there is one."""


class Whisper:
    """Wraps the float model. Calibration and the search use that model's transcripts."""

    def __init__(self, model: Model, name: str, names: Names | None, language: str | None) -> None:
        self._name, self._names = name, names
        network = EncoderDecoder(model, names)
        self.tokenizer = load_tokenizer(self._name)
        self.prompt = load_prompt(self._name, self.tokenizer, language)
        self._extractor = load_feature_extractor(self._name)
        self.teacher = Listener(self, model, self._checked(network))
        settings = astuple(self.prompt), self._extractor.to_json_string(), repr(names)
        self._key = fingerprint(_VERSION, settings)
        self.decoding = (
            f"greedy, {self.prompt.language}, no timestamps, {self._extractor.chunk_length} s "
            f"chunks, at most {network.length} tokens"
        )

    def sample(self, utterance: Utterance) -> Sample:
        """A sample that loads its chunks' `features`, [chunks, mels, frames], and `audio`."""
        rate, length = self._extractor.sampling_rate, self._extractor.n_samples

        def load() -> dict[str, np.ndarray]:
            chunks = split_at_pauses(utterance.load(rate), length)
            audio = np.full((len(chunks), length), self._extractor.padding_value, np.float32)
            for padded, chunk in zip(audio, chunks, strict=True):
                padded[: len(chunk)] = chunk
            features = self._extractor(chunks, sampling_rate=rate)["input_features"]
            return {"features": features, "audio": audio}

        return Sample(utterance.name, fingerprint(utterance.digest, self._key), load)

    def fed(self, sample: Sample) -> object:
        """What a sample's digest lacks. It has the sound and all of the extractor's settings.

        Those decide the spectrogram, unless the extractor is the model's own code. Hashing every
        spectrogram would keep machines from sharing a study, as its last bits depend on the CPU.
        """
        is_stock = type(self._extractor).__module__.startswith("transformers.")
        return None if is_stock else array_digest({"features": sample.load()["features"]})

    def runner(self, model: Model) -> "Listener":
        if model is self.teacher.model:
            return self.teacher
        network = self._checked(EncoderDecoder(model, self._names))
        if (theirs := network.vocabulary) != (ours := self.teacher.network.vocabulary):
            raise other_reference(
                f"the reference's vocabulary, of {theirs}, differs from the model's, of {ours}"
            )
        return Listener(self, model, network)

    def decode(self, outputs: Outputs) -> str:
        assert isinstance(outputs, UtteranceOutputs)
        return self.text(outputs.transcript)

    def text(self, transcript: Transcript) -> str:
        pieces = (self.tokenizer.decode(t, skip_special_tokens=True).strip() for t in transcript)
        return " ".join(filter(None, pieces))

    def _checked(self, network: EncoderDecoder) -> EncoderDecoder:
        remedy = "set `tokenizer` or --tokenizer to the model that the packages were made from"
        wanted = [self._extractor.feature_size, getattr(self._extractor, "nb_max_frames", None)]
        if [size for size in network.shape if size > 1] != wanted:
            raise InputError(
                f"the encoder takes {list(network.shape)}, but {self._name} makes spectrograms of "
                f"{wanted}; {remedy}."
            )
        if network.audio not in (None, self._extractor.n_samples):
            raise InputError(
                f"the model takes {network.audio} samples of audio, but {self._name} takes "
                f"{self._extractor.n_samples}; {remedy}."
            )
        prompt = self.prompt
        largest = max(prompt.end, *prompt.tokens, *prompt.suppressed, *prompt.suppressed_first)
        if largest >= network.vocabulary or len(self.tokenizer) > network.vocabulary:
            raise InputError(
                f"the decoder has {network.vocabulary} tokens, fewer than {self._name}; {remedy}."
            )
        if network.length <= len(prompt.tokens):
            raise InputError(
                f"the decoder holds {network.length} tokens, which the prompt fills; convert it "
                "with a longer window."
            )
        return network


class Listener:
    """The runner. Its one output, `logits`, is [tokens of the float transcript, vocabulary]."""

    def __init__(self, whisper: Whisper, model: Model, network: EncoderDecoder) -> None:
        self.whisper = whisper
        self.model = model
        self.network = network
        self.executors = network.executors

    def run(self, sample: Sample, weights: Weights | None = None) -> Outputs:
        """With no `weights`, nothing is computed until it is asked for."""
        outputs = UtteranceOutputs(self, sample, weights)
        return outputs if weights is None else dict(outputs)

    def record_ops(
        self,
        samples: Sequence[Sample],
        ops: Collection[Op],
        record: Recorder,
        weights: Weights | None = None,
    ) -> Iterator[set[Op]]:
        chunks = []
        for sample in progress.track(samples, "Transcribing the calibration audio"):
            outputs = UtteranceOutputs(self.whisper.teacher, sample)
            for heard, tokens in zip(self.heard(outputs.loaded), outputs.transcript, strict=True):
                chunks.append((sample, heard, self.fed(tokens)))
        return self.network.record_ops(chunks, ops, record, weights)

    def heard(self, loaded: Mapping[str, np.ndarray]) -> np.ndarray:
        """What the model is given of each chunk of a sample."""
        return np.asarray(loaded["audio" if self.network.audio else "features"])

    def fed(self, tokens: Sequence[int]) -> np.ndarray:
        """What the decoder is given to predict these tokens."""
        fed = [*self.whisper.prompt.tokens, *tokens[:-1]]
        return np.array(fed[: self.network.length], np.int32)


class UtteranceOutputs(Mapping[str, Tensor]):
    """One model's outputs on one utterance. Each is computed on first use and then kept."""

    def __init__(self, listener: Listener, sample: Sample, weights: Weights | None = None) -> None:
        self._listener = listener
        self._whisper = listener.whisper
        self._sample = sample
        self._weights = weights
        self._logits: dict[tuple[int, ...], Tensor] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(["logits"])

    def __len__(self) -> int:
        return 1

    def __getitem__(self, name: str) -> Tensor:
        if name != "logits":
            raise KeyError(name)
        teacher = self._whisper.teacher
        is_own = self._listener is teacher and self._weights is None
        return self.logits((self if is_own else UtteranceOutputs(teacher, self._sample)).transcript)

    @cached_property
    def loaded(self) -> Mapping[str, np.ndarray]:
        return self._sample.load()

    @cached_property
    def transcript(self) -> Transcript:
        """Read from the cache if the same weights have decoded this audio before."""

        def write(out: Path) -> None:
            with torch.no_grad():
                out.write_text(json.dumps([self._decode(i) for i in range(len(self._encoded))]))

        model = self._listener.model
        place = model.backend if model.runs_whole else model.device.type
        key = fingerprint(model.package.digest, (version("quantlab"), model.precision, place))
        if fed := self._whisper.fed(self._sample):
            key = fingerprint(key, fed)
        with reading(cached(f"transcripts/{key}/{self._sample.digest}.json", write)) as entry:
            return json.loads(entry.read_text())

    @property
    def is_unended(self) -> bool:
        return any(tokens[-1] != self._whisper.prompt.end for tokens in self.transcript)

    def logits(self, transcript: Transcript) -> Tensor:
        """The logits that predict each of a transcript's tokens, given those before it."""
        keys = [(index, *tokens) for index, tokens in enumerate(transcript)]
        for key in keys:
            if key not in self._logits:
                fed, given = self._listener.fed(key[1:]), self._encoded[key[0]]
                logits = self._listener.network.logits(fed, given, self._weights)
                self._logits[key] = logits[len(self._whisper.prompt.tokens) - 1 :]
        pieces = [self._logits[key] for key in keys]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    @cached_property
    def _encoded(self) -> list[Given]:
        chunks = self._listener.heard(self.loaded)
        return [self._listener.network.encode(chunk, self._weights) for chunk in chunks]

    def _decode(self, chunk: int) -> list[int]:
        """Decode greedily until the end token or the decoder's last position."""
        prompt, network = self._whisper.prompt, self._listener.network
        step = network.stepper(self._encoded[chunk])
        tokens, rows = list[int](), []
        for _ in range(len(prompt.tokens), network.length):
            rows.append(step(tokens[-1:] or prompt.tokens))
            allowed = rows[-1].clone()
            allowed[[*prompt.suppressed, *(() if tokens else prompt.suppressed_first)]] = -math.inf
            token = int(allowed.argmax())
            if not allowed[token].isfinite():
                raise NonFiniteOutputError(
                    f"the model's logits hold NaN or inf on {self._sample.name}."
                )
            tokens.append(token)
            if token == prompt.end:
                break
        self._logits[(chunk, *tokens)] = torch.stack(rows)
        return tokens


def split_at_pauses(audio: np.ndarray, limit: int) -> list[np.ndarray]:
    """All the audio, in the fewest chunks of at most `limit` samples. Their lengths are similar,
    as Whisper invents words for a very short chunk. Cuts fall where the audio is quietest."""
    chunks, width = [], max(1, limit // _PAUSES_PER_CHUNK)
    while len(audio) > limit:
        count = math.ceil(len(audio) / limit)
        even = len(audio) // count
        first = max(len(audio) - (count - 1) * limit, even - limit // 6)
        cuts = np.arange(first, min(limit, even + limit // 6) + 1)
        energy = np.concatenate([[0], np.square(audio[: limit + width], dtype=float).cumsum()])
        ends = (np.clip(cuts + shift, 0, len(energy) - 1) for shift in (-width // 2, width // 2))
        before, after = (energy[end] for end in ends)
        cut = cuts[np.argmin(after - before)]
        chunks.append(audio[:cut])
        audio = audio[cut:]
    return [*chunks, audio]
