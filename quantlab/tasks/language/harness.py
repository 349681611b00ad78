"""Load the tasks of lm-evaluation-harness, and score a model on them as columns of results."""

import math
import os
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from numbers import Real
from typing import Any

import numpy as np
from ruamel.yaml import YAML

from quantlab.support import progress
from quantlab.support.cache import fingerprint
from quantlab.support.errors import InputError, first_line, nearest, recorded_warnings, warn
from quantlab.support.files import user_path
from quantlab.support.quiet import silenced
from quantlab.support.shipped import shipped
from quantlab.support.trust import is_trusted
from quantlab.tasks.data.named import local_copy
from quantlab.tasks.language.text_model import TextModel

_RESAMPLES = 1000
_SEED = 1234
"""lm-eval's own, for NumPy and for the choice of few-shot examples."""


def as_harness_model(model: TextModel, title: str) -> Any:
    require_harness()
    from quantlab.tasks.language.harness_model import HarnessModel

    return HarnessModel(model, title)


def require_harness() -> None:
    if find_spec("lm_eval") is None:
        raise InputError("this needs lm-eval; add it with `pip install 'quantlab[harness]'`.")


@dataclass(frozen=True)
class Harness:
    """`loaded` is lm-eval's table of tasks and groups. Each task's first `samples` are scored."""

    loaded: Mapping[str, Any]
    samples: int | None

    @property
    def digest(self) -> str:
        """Of each task's settings and documents, wherever its files lie."""
        found = []
        for name, task in self.loaded["tasks"].items():
            settings = task.dump_config() | {"metadata": None, "dataset_kwargs": None}
            documents = [repr(doc) for _, doc in task.doc_iterator(limit=self.samples)]
            # A function within a setting, such as a filter, prints with its address.
            found.append((name, re.sub(" at 0x[0-9a-f]+>", ">", repr(settings)), documents))
        return fingerprint(version("lm_eval"), found)

    def score(self, model: TextModel, title: str) -> dict[str, Any]:
        """The columns `harness.TASK.METRIC`, with `_stderr` where lm-eval gives one."""
        from lm_eval import evaluate

        with _calling("score its tasks"):
            for task in self.loaded["tasks"].values():
                task.set_fewshot_seed(_SEED)
            found = evaluate(
                as_harness_model(model, title),
                self.loaded,
                limit=self.samples,
                bootstrap_iters=_RESAMPLES,
                log_samples=False,
                confirm_run_unsafe_code=is_trusted(),
            )
        columns: dict[str, Any] = {}
        for name, scores in found["results"].items():
            for key, value in scores.items():
                metric, _, choice = key.partition(",")
                if choice and isinstance(value, Real) and math.isfinite(value):
                    stem, error, _ = metric.partition("_stderr")
                    stem += "" if choice == "none" else f"_{choice}"
                    columns[f"harness.{name}.{stem}{error}"] = float(value)
            if counts := found["n-samples"].get(name):
                columns[f"harness.{name}.samples"] = counts["effective"]
        return columns | {"harness_context": model.length, "lm_eval_version": version("lm_eval")}


def load_harness(
    tasks: Sequence[str], samples: int | None = None, fewshot: int | None = None
) -> Harness:
    """`tasks` are lm-eval's names of tasks, groups or tags, or the paths of YAML files."""
    require_harness()
    specs = [_spec(name, fewshot) for name in dict.fromkeys(tasks)]
    names = [spec for spec in specs if isinstance(spec, str) and not _is_file(spec)]
    with progress.stage("Loading lm-eval's tasks"), _calling(f"load {', '.join(tasks)}"):
        from lm_eval.tasks import TaskManager

        from quantlab.tasks.language.harness_model import generation_options

        # Listing lm-eval's own tasks takes seconds. A file may be a group of them.
        files = (user_path(s) for s in specs if isinstance(s, str) and s not in names)
        lists_all = bool(names) or any(b"group:" in file.read_bytes() for file in files)
        manager = TaskManager(include_defaults=lists_all)
        if lacking := [name for name in names if name not in manager.all_tasks]:
            raise InputError(
                f"lm-eval has no task '{lacking[0]}'; did you mean "
                f"'{nearest(lacking[0], manager.all_tasks)}'? `lm-eval ls tasks` lists them."
            )
        loaded = manager.load(specs)
        for task in loaded["tasks"].values():
            if task.get_config("output_type") == "generate_until":
                generation_options(task.get_config("generation_kwargs"))
    for name, task in loaded["tasks"].items():
        own = task.get_config("num_fewshot")
        if own == 0 and fewshot:
            warn(f"lm-eval's task {name} takes no few-shot examples, so it gets none.")
        task.set_config("num_fewshot", own or 0 if fewshot is None or own == 0 else fewshot)
        if getattr(task, "UNSAFE_CODE", False) and not is_trusted():
            raise InputError(
                f"lm-eval's task {name} runs code that the model writes; allow that with "
                "`trust_remote_code: true` or --trust-remote-code."
            )
    return Harness(loaded, samples)


def _is_file(name: str) -> bool:
    return name.endswith((".yaml", ".yml"))


def _spec(name: str, fewshot: int | None) -> Any:
    """A task that QUANTLAB_DATA has a copy of is defined on that. It has no training examples."""
    if _is_file(name):
        if not user_path(name).is_file():
            raise InputError(f"the task file {name} does not exist; check the path.")
        return str(user_path(name))
    if not fewshot and (file := shipped("evals/harness").get(name)):
        definition = YAML(typ="safe").load(file)
        if path := local_copy(definition):
            files = {"data_files": {"test": str(path)}}
            source = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
            return {"task": name, **source, **definition["task"]}
    return name


@contextmanager
def _calling(work: str) -> Iterator[None]:
    """Run lm-eval quietly, with the seeds of its own command, and with one message for a fault."""
    states = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(_SEED)
    os.environ.setdefault("DISABLE_MULTIPROC", "1")  # It would fork the model for a standard error.
    try:
        with recorded_warnings() as issued, silenced():
            yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # A task is a program, and its data may be out of reach.
        raise InputError(
            f"lm-eval cannot {work} ({type(error).__name__}: {first_line(error)}). Check the task, "
            "and the network if its data is on the hub."
        ) from error
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
    for message in issued:
        warn(message)
