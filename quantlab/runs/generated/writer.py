"""Have a package's source model write text, a batch at a time, and cut that into windows."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from quantlab.mil.package import Package
from quantlab.runs.generated import passages
from quantlab.runs.generated.passages import CannotWriteError, Passage
from quantlab.runs.generated.prompts import catalogue, prompts_of
from quantlab.support import progress
from quantlab.support.cache import cached, fingerprint, is_cached, reading
from quantlab.support.errors import warn
from quantlab.support.files import scratch_folder
from quantlab.tasks.data.samples import Dataset, Sample
from quantlab.tasks.data.source import GENERATED
from quantlab.tasks.data.text import ROW_SEPARATOR
from quantlab.tasks.language.tokens import added_tokens

_VERSION = 1
"""Part of the cache key: raise it when the same model and prompts would give other text."""

_LEAST_KEPT = 0.2
_USUALLY_KEPT = 0.6
"""Of the tokens that a batch has room for beside its prompts."""

_UNREADABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f\ufffd]")
_STAND_IN_PROMPTS = 500


class Writer:
    """Batches are written in order, and each is cached, so more samples extend the same text.

    `read` cuts a text file into samples. Reading the text as a user's would be read gives the
    tokens that the tokenizer chooses, which are not always those that were sampled.
    """

    def __init__(
        self,
        package: Package,
        tokenizer: Any,
        seed: int,
        read: Callable[[str], Dataset],
        writes: bool,
    ) -> None:
        if not (revision := package.metadata.get("quantlab.revision")):
            raise CannotWriteError("it has no source model, and would itself be too slow")
        self._package, self._tokenizer, self._seed = package, tokenizer, seed
        self._read, self._writes = read, writes
        self._end = tokenizer.eos_token or ROW_SEPARATOR
        words = tokenizer.get_vocab(), tokenizer.chat_template, added_tokens(tokenizer), self._end
        self._key = fingerprint(_VERSION, revision, words, catalogue(), seed)
        self._texts: list[str] = []
        self._seen: set[tuple[int, ...]] = set()
        self._windows: list[Sample] = []

    def window(self, index: int) -> Sample:
        while index >= len(self._windows):
            self._texts.append(self._text(len(self._texts)))
            with scratch_folder() as scratch:
                (file := scratch / f"{GENERATED}.raw").write_text("".join(self._texts), "utf-8")
                found = self._read(str(file)).samples
            # A text of less than one window is read as a short one.
            self._windows += found[len(self._windows) :] if len(found) > 1 else []
        return self._windows[index]

    def _text(self, number: int) -> str:
        name = f"texts/{self._key}/{number}.json"
        if not (self._writes or is_cached(name)):
            prompts = islice(prompts_of(number, self._tokenizer, self._seed), _STAND_IN_PROMPTS)
            return "".join(map(self._decoded, prompts))
        with reading(cached(name, lambda out: self._write(number, out))) as entry:
            batch = json.loads(entry.read_text())
        found = [Passage(**own) for own in batch["passages"]]
        kept = list(passages.distinct(found, self._seen))
        room = max(batch["tokens"] - sum(len(own.prompt) for own in found), batch["tokens"] / 4)
        share = sum(len(own.written) for own in kept) / room
        if share < _LEAST_KEPT:
            raise CannotWriteError("nearly all that it writes is empty, loops or repeats itself")
        if share < _USUALLY_KEPT:
            warn(
                "much of what the model wrote was empty, looped or repeated itself, and is left "
                "out; the rest may be too alike, so add other data in `calibration.mix`."
            )
        return "".join(self._decoded(own.prompt + own.written) for own in kept)

    def _decoded(self, tokens: Sequence[int]) -> str:
        text = self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        return _UNREADABLE.sub("", text) + self._end

    def _write(self, number: int, out: Path) -> None:
        # This imports transformers' models, which takes seconds.
        from quantlab.runs.generated.source_model import SourceModel

        model, tokenizer = SourceModel(self._package), self._tokenizer
        rows = range(number * model.rows, (number + 1) * model.rows)
        # A prompt must leave room to write in.
        room = model.length // 2
        prompts = [(p[-room:] for p in prompts_of(row, tokenizer, self._seed)) for row in rows]
        stops = {*model.stops, tokenizer.eos_token_id}
        gap = tokenizer(self._end, add_special_tokens=False)["input_ids"]
        generator, count = np.random.default_rng([self._seed, number, 1]), model.rows * model.length
        title = f"Writing {count:,} tokens of calibration text, batch {number + 1}"
        with (
            progress.stage(title, model.length - 1) as advance,
            model.batch(len(tokenizer)) as step,
        ):

            def counted(tokens: Any) -> Any:
                advance()
                return step(tokens)

            found = passages.write(counted, prompts, model.length, stops, gap, generator)
        out.write_text(json.dumps({"tokens": count, "passages": list(map(asdict, found))}))
