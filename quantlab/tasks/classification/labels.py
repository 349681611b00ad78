"""Turn the labels of a table into a classifier's class numbers, or a reranker's relevances."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from quantlab.support.errors import InputError, warn
from quantlab.tasks.data.columns import as_number
from quantlab.tasks.data.examples import Example, Examples
from quantlab.tasks.labels import both_lists, folded, mismatch

_SEVERAL = (list, tuple, Mapping)
_TRUTHS = {"false": 0.0, "true": 1.0}

_FEWEST_ROWS = 20
_LEAST_GAIN = 0.25
"""The accuracy that another order of the labels must add before it is suggested."""


def class_numbers(found: Examples, classes: Sequence[str]) -> list[int | None]:
    """The labels are all names of classes, or else all their numbers."""
    cells = [_cell(row, found.classes) for row in found.rows]
    labels = list(found.classes) or sorted({cell for cell in cells if cell is not None})
    names = [folded(name) for name in classes]
    numbers = {label: names.index(folded(label)) for label in labels if folded(label) in names}
    numbers |= {label: classes.index(label) for label in labels if label in classes}
    if len(numbers) < len(labels):
        numbers = _by_number(found, labels, classes, numbers)
    return [None if cell is None else numbers[cell] for cell in cells]


def _by_number(
    found: Examples, labels: Sequence[str], classes: Sequence[str], named: Mapping[str, int]
) -> dict[str, int]:
    is_unnamed = all(name == f"LABEL_{index}" for index, name in enumerate(classes))
    if found.classes and is_unnamed and len(labels) == len(classes):
        return {label: index for index, label in enumerate(labels)}
    values = {label: _number(label) for label in labels}
    numbers = {k: int(v) for k, v in values.items() if v is not None and v in range(len(classes))}
    if len(numbers) < len(labels):
        odd = min((x for x in labels if x not in named), key=numbers.__contains__)
        raise InputError(
            f"{mismatch(found.name, odd, labels, classes)} Write every label as the name of a "
            "class, or every one as its number from 0."
        )
    if len(set(numbers.values())) < len(classes) <= len(found.rows) / 10:
        warn(
            f"the labels are read as numbers of classes, but some classes never occur, so they may "
            f"be numbered in another way. {both_lists(found.name, labels, classes)}"
        )
    return numbers


def check_order(labels: Sequence[str], predicted: Sequence[str]) -> None:
    """Data sets number the same classes in different orders, and only the predictions show it."""
    counts = defaultdict[str, Counter[str]](Counter)
    for label, own in zip(labels, predicted, strict=True):
        counts[label][own] += 1
    usual = {label: max(own, key=own.__getitem__) for label, own in counts.items()}
    gain = sum(own[usual[label]] - own[label] for label, own in counts.items()) / len(labels)
    is_an_order = len({*usual.values()}) == len(usual) > 1
    if is_an_order and len(labels) >= _FEWEST_ROWS and gain >= _LEAST_GAIN:
        label = min(label for label in usual if usual[label] != label)
        warn(
            f"the model mostly says '{usual[label]}' of texts labelled '{label}', and another "
            "order of the labels would fit far better, so the data may number its classes in "
            "another way than the model; write the labels as names."
        )


def has_several(found: Examples) -> bool:
    return any(isinstance(row.label, _SEVERAL) for row in found.rows)


def relevances(found: Examples) -> list[float | None]:
    cells = [
        _cell(row, found.classes and [*map(str, range(len(found.classes)))]) for row in found.rows
    ]
    labels = sorted({cell for cell in cells if cell is not None})
    if any(_number(label) is None for label in labels):
        raise InputError(
            f"the model gives one score, so its labels must be numbers. "
            f"{both_lists(found.name, labels, ['a score'])} Write 1 for a relevant text and 0 for "
            "another, or give graded scores."
        )
    return [None if cell is None else _number(cell) for cell in cells]


def _cell(row: Example, names: Sequence[str]) -> str | None:
    if isinstance(row.label, _SEVERAL):
        raise InputError(f"{row.where} has several labels, and accuracy needs one for each text.")
    if names and isinstance(row.label, int):
        # Test splits mark a label that is withheld with -1.
        return names[row.label] if row.label >= 0 else None
    return None if row.label is None else str(row.label).strip()


def _number(label: str) -> float | None:
    return _TRUTHS.get(label.casefold(), as_number(label))
