"""Stored work is keyed on what a task really feeds and scores."""

import numpy as np

from quantlab.tasks.data.samples import Dataset, Sample, array_digest
from quantlab.tasks.data.source import DataSource
from quantlab.tasks.task import Task


class Scaled(Task):
    def __init__(self, scale):
        self.scale, self.hashed = scale, []

    def samples(self, source, purpose):
        return Dataset("letters", [Sample(letter, letter, dict) for letter in "abcdef"])

    def used(self, sample):
        self.hashed.append(sample.name)
        return self.scale


def test_the_digest_follows_what_is_used_and_the_released_one_does_not():
    plain, one, two = (Scaled(s).read(DataSource(""), "calibration").take(3) for s in (None, 1, 2))
    assert len({plain.digest, one.digest, two.digest}) == 3
    assert plain.digest == one.released_digest == two.released_digest


def test_only_the_samples_that_are_taken_are_hashed_and_each_once():
    task = Scaled(1)
    taken = task.read(DataSource(""), "calibration").take(3)
    assert taken.digest != taken.without(taken.take(1)).digest
    assert task.hashed == [sample.name for sample in taken.samples]


def test_arrays_are_told_apart_by_name_type_shape_and_values():
    zeros = np.zeros((2, 3), np.int32)
    others = [zeros, zeros.astype(np.float32), zeros.T, zeros + 1]
    assert len({array_digest({name: array}) for name in "xy" for array in others}) == 8
    counted = np.arange(6).reshape(2, 3)
    assert array_digest({"x": counted}) == array_digest({"x": np.asfortranarray(counted)})
