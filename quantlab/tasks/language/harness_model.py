"""A package as a model of lm-evaluation-harness. It follows the conventions of that library's own
`hf` model, so that scores compare with published ones."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from quantlab.support import progress
from quantlab.support.errors import InputError, warn
from quantlab.tasks.language.generation import answer
from quantlab.tasks.language.text_model import TextModel
from quantlab.tasks.metrics import NonFiniteOutputError

_ROWS_AT_ONCE = 256

Pair = tuple[Sequence[int], Sequence[int]]
"""The tokens of a context, and those of the continuation that is scored."""


class HarnessModel(TemplateLM):
    """`title` names it in progress bars."""

    def __init__(self, model: TextModel, title: str) -> None:
        super().__init__()
        self._model, self._words, self._title = model, model.words, title
        self.tokenizer, self.max_length = model.words.tokenizer, model.length
        self._seed = 0

    @property
    def eot_token_id(self) -> int:
        if not self._words.ends:
            raise InputError(
                f"the tokenizer {self._words.name} has no end token, with which lm-eval starts a "
                "text that has no context; set `tokenizer` or --tokenizer to the model's own."
            )
        return self._words.ends[0]

    @property
    def prefix_token_id(self) -> int:
        own = self.tokenizer.bos_token_id
        return self.eot_token_id if own is None else own

    @property
    def tokenizer_name(self) -> str:
        return self._words.name.replace("/", "__")

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return self._words.chat(chat_history, add_generation_prompt)

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if add_special_tokens is None:
            start = self.tokenizer.bos_token or self.tokenizer.eos_token
            add_special_tokens = not (start and string.startswith(start))
        return self._words.encode(string, add_special_tokens)

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        pairs = [(request[1] or [self.prefix_token_id], request[2]) for request in requests]
        if empty := [request[0] for request in requests if not request[2]]:
            raise InputError(
                f"lm-eval asks for the likelihood of {empty[0][1]!r}, which adds no token to its "
                "context, and so would count as certain; check the task's choices and delimiter."
            )
        self._warn_if_cut([len(a) + len(b) - 1 > self.max_length for a, b in pairs])
        found = self._scores(pairs)
        for request, score in zip(requests, found, strict=True):
            self.cache_hook.add_partial("loglikelihood", request[0], score)
        return found

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        texts = [list(self._windows(request.args[0])) for request in requests]
        found = iter(self._scores([window for windows in texts for window in windows]))
        return [sum((next(found)[0] for _ in windows), 0.0) for windows in texts]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        texts, are_cut = [], []
        for request in progress.track(requests, f"lm-eval: writing with {self._title}"):
            context, options = request.args[0], generation_options(request.args[1])
            until, count = [text for text in options["until"] if text], options["max_gen_toks"]
            prompt = self.tok_encode(context) or [self.prefix_token_id]
            # A short window is shared, where lm-eval's own model would refuse.
            room = self.max_length - count if count < self.max_length else self.max_length // 2
            self._seed += 1
            found = answer(
                self._model,
                prompt[-room:],
                count,
                temperature=options["temperature"],
                seed=self._seed,
                until=until,
            )
            are_cut.append(len(prompt) > room or found.stop == "window")
            # Read alone, they lose a first space with many tokenizers, which exact matches notice.
            text = self.tokenizer.decode(found.token_ids, skip_special_tokens=True)
            texts.append(postprocess_generated_text(text, until, None))
            self.cache_hook.add_partial("generate_until", request.args, texts[-1])
        self._warn_if_cut(are_cut)
        return texts

    def _windows(self, text: str) -> Iterator[Pair]:
        tokens = self.tok_encode(text)
        windows = get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, 1)
        return map(make_disjoint_window, windows)

    def _scores(self, pairs: Sequence[Pair]) -> list[tuple[float, bool]]:
        """Choices of one token each have the same input, which is run once for all of them."""
        calls: dict[tuple[tuple[int, ...], int], list[int]] = {}
        for index, (context, rest) in enumerate(pairs):
            if len(rest) > self.max_length:
                raise InputError(
                    f"lm-eval asks for the likelihood of {len(rest)} tokens, but the model takes "
                    f"{self.max_length}; convert it with a longer --length."
                )
            fed = (*context, *rest)[-self.max_length - 1 : -1]
            calls.setdefault((fed, len(rest)), []).append(index)
        scores = [(0.0, True)] * len(pairs)
        with torch.no_grad():
            for (fed, count), indices in progress.track(calls.items(), f"lm-eval: {self._title}"):
                own = self._score_call(fed, count, [pairs[index][1] for index in indices])
                for index, score in zip(indices, own, strict=True):
                    scores[index] = score
        return scores

    def _score_call(
        self, fed: Sequence[int], count: int, continuations: Sequence[Sequence[int]]
    ) -> list[tuple[float, bool]]:
        self._model.check([rest[-1] for rest in continuations])
        logits, targets = self._model.logits(fed), torch.tensor(continuations).T
        picked, best, first = [], [], len(fed) - count
        for start in range(0, count, _ROWS_AT_ONCE):
            stop = min(start + _ROWS_AT_ONCE, count)
            rows = logits[first + start : first + stop].log_softmax(-1).cpu()
            picked.append(rows.gather(1, targets[start:stop]))
            best.append(rows.argmax(1, keepdim=True))
        totals, are_best = torch.cat(picked).double().sum(0), (torch.cat(best) == targets).all(0)
        if totals.isnan().any():
            raise NonFiniteOutputError("the model's logits hold NaN or inf on a task of lm-eval.")
        return list(zip(totals.tolist(), are_best.tolist(), strict=True))

    def _warn_if_cut(self, are_cut: Sequence[bool]) -> None:
        if any(are_cut):
            warn(
                f"{sum(are_cut)} of lm-eval's {len(are_cut)} requests were cut to the model's "
                f"window of {self.max_length} tokens, so a longer window would score otherwise."
            )


def generation_options(given: dict[str, Any]) -> dict[str, Any]:
    """A task's `until`, `max_gen_toks` and `temperature`. Any other option must have no effect."""
    options = dict(normalize_gen_kwargs(given))
    is_sampled, temperature = options.pop("do_sample"), options.pop("temperature", 1)
    own = {key: options.pop(key) for key in ("until", "max_gen_toks")}
    cutoffs = {"top_p": 1, "top_k": 0, "min_p": 0}
    neutral = {"num_beams": 1, "repetition_penalty": 1, "no_repeat_ngram_size": 0} | cutoffs
    for key, value in options.items():
        if value not in (None, neutral.get(key)) and (is_sampled or key not in cutoffs):
            raise InputError(
                f"the task generates with `{key}`, which quantlab lacks; remove it from the task."
            )
    return own | {"temperature": float(temperature) if is_sampled else 0}
