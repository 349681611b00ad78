"""`data: generated`: calibration text that the float model writes, as much as is asked for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from quantlab.mil.package import Package
from quantlab.runs.generated.passages import CannotWriteError
from quantlab.runs.generated.writer import Writer
from quantlab.runs.recipe.schema import Recipe
from quantlab.support.errors import InputError, warn
from quantlab.tasks.data.mix import mixed
from quantlab.tasks.data.samples import Dataset, LazySamples, Sample
from quantlab.tasks.data.source import GENERATED, DataSource
from quantlab.tasks.task import Task
from quantlab.tasks.tokenizer import load_tokenizer, tokenizer_name

INSTEAD = ("pydoc-calibration", "python-calibration")
"""For a package that cannot write. These need no network."""

_ENDLESS = 2**30


def generated(recipe: Recipe, task: Task, package: Package, writes: bool) -> Dataset:
    """Unless it `writes`, prompts stand in for text that the cache lacks. That is enough to check a
    recipe, or to time it."""
    assert recipe.calibration
    if task.name != "causal-lm":
        raise InputError(
            f"only a language model can write its own data, and the task is {task.name}; give "
            f"samples in place of `{GENERATED}`."
        )
    bos, context = recipe.calibration.bos, recipe.calibration.context

    def read(name: str) -> Dataset:
        return task.read(DataSource(name, bos=bos), "calibration", context)

    tokenizer = load_tokenizer(tokenizer_name(package, recipe.tokenizer))
    try:
        writer = Writer(package, tokenizer, recipe.seed, read, writes)
        writer.window(0)
    except CannotWriteError as error:
        in_the_mix = {source.data for source in recipe.calibration.sources.values()}
        names = [name for name in INSTEAD if name not in in_the_mix] or INSTEAD
        warn(
            f"{error} It is calibrated on {' and '.join(names)} instead, which is far less varied. "
            "Give the Hugging Face model itself, or data of your own."
        )
        wholes = list(map(read, names))
        count = min(len(whole.samples) for whole in wholes)
        order = [index for index in range(len(wholes)) for _ in range(count)]
        return mixed(" + ".join(names), [whole.take(count) for whole in wholes], order)
    return _Endless(GENERATED, _Windows(writer))


@dataclass(frozen=True, eq=False)
class _Windows(LazySamples):
    """All that the model could write, but for those whose digests are `used`."""

    writer: Writer
    used: frozenset[str] = frozenset()

    def __len__(self) -> int:
        return _ENDLESS

    def make(self, index: int) -> Sample:
        windows = map(self.writer.window, range(_ENDLESS))
        return next(islice((w for w in windows if w.digest not in self.used), index, None))

    def without(self, others: Sequence[Sample]) -> "_Windows":
        return replace(self, used=self.used | {sample.digest for sample in others})


class _Endless(Dataset):
    def take(self, count: int | None) -> Dataset:
        """The first samples, since every stretch of the text has all kinds of prompt."""
        assert count is not None
        return Dataset(self.name, self.samples[:count])
