"""A report as text for a person to read."""

import re
from collections.abc import Iterator, Mapping, Sequence

from quantlab.models.inspect.activations import describe_counts
from quantlab.models.inspect.report import Report, Weight, named, wrapped
from quantlab.support.amounts import counted, size_text

_NUMBER = re.compile(r"(?<=[_.])\d+(?=[_.]|$)")


def summarize(report: Report) -> str:
    facts = [report.format]
    facts += [f"iOS {report.os}"] if report.os else []
    facts += [f"{size_text(report.weight_bytes)} of constants"] if report.weight_bytes else []
    facts += ["TRUNCATED"] if report.truncated else []
    sections = [[f"{report.source}: {', '.join(facts)}"]]
    for name, signature in report.functions.items():
        inputs = _wrapped("inputs: ", _variables(signature.inputs))
        outputs = _wrapped("outputs: ", _variables(signature.outputs))
        sections.append([f"Function {name}", *inputs, *outputs])
    if report.feeding or report.interface:
        sections.append(["Inputs of the decoder", *_feeding_lines(report)])
    counts = ", ".join(f"{name}\xa0{count:,}" for name, count in report.ops.items())
    sections.append([f"Ops: {sum(report.ops.values()):,}", *_wrapped("", counts or "none")])
    if report.custom_ops:
        sections[-1] += _wrapped("custom: ", ", ".join(report.custom_ops))
    noun = "Parameters" if report.format == "torch graph" else "Weights"
    sections.append([f"{noun}: {len(report.weights):,}", *_weight_lines(report)])
    if report.activations:
        sections.append(["Activations", *_activation_lines(report)])
    notes = {
        "Inferred": report.inferred,
        "Cannot be known": report.unknown,
        "Warnings": report.warnings,
    }
    for title, items in notes.items():
        if items:
            sections.append([title, *(line for item in items for line in _wrapped("- ", item))])
    return "\n\n".join("\n".join(section) for section in sections)


def _feeding_lines(report: Report) -> Iterator[str]:
    """A line for each input, but one for all the layers or parts in which it is fed alike."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name, text in report.feeding.items():
        groups.setdefault((_NUMBER.sub("*", name), _NUMBER.sub("*", text)), []).append(name)
    for names in groups.values():
        yield from _wrapped(f"{_merged(names)}: ", _merged([report.feeding[n] for n in names]))
    if report.interface:
        yield "  In doubt; to score it, fill in this section of a recipe:"
        yield from (f"    {line}" for line in report.interface.splitlines())


def _weight_lines(report: Report) -> Iterator[str]:
    if report.weights:
        yield from _table(("role", "scheme", "count", "size"), _by_role(report.weights))
        yield ""
        header = ("name", "count", "shape", "role", "scheme", "size of each")
        yield from _table(header, _by_name(report.weights))
    reasons = {w.name: w.site.reason for w in report.weights if w.site and w.site.reason}
    for reason in dict.fromkeys(reasons.values()):
        names = named([name for name in reasons if reasons[name] == reason])
        yield from _wrapped("Not quantized unless a rule asks: ", f"{names}; {reason}.")
    if report.buffers:
        yield from _wrapped("buffers and constants: ", ", ".join(report.buffers))
    if report.unlisted:
        yield f"  Not listed: {counted(report.unlisted, 'small compressed constant')}."


def _activation_lines(report: Report) -> Iterator[str]:
    yield from _wrapped("8-bit inputs: ", describe_counts(report.activations))
    for reason in dict.fromkeys(report.float_ops.values()):
        names = named([name for name, own in report.float_ops.items() if own == reason])
        yield from _wrapped("In float: ", f"{names}; {reason}.")


def _by_role(weights: Sequence[Weight]) -> Iterator[tuple[str, ...]]:
    groups: dict[tuple[str, str], list[int | None]] = {}
    for weight in weights:
        groups.setdefault(("+".join(weight.roles), _scheme(weight)), []).append(weight.bytes)
    for labels, sizes in groups.items():
        total = None if None in sizes else sum(filter(None, sizes))
        yield *labels, str(len(sizes)), size_text(total)


def _by_name(weights: Sequence[Weight]) -> Iterator[tuple[str, ...]]:
    """A row for each weight, but one for all the layers in which it is the same."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for weight in weights:
        shape = "?" if weight.shape is None else "x".join(map(str, weight.shape)) or "scalar"
        columns = shape, "+".join(weight.roles), _scheme(weight), size_text(weight.bytes)
        groups.setdefault((_NUMBER.sub("*", weight.name), *columns), []).append(weight.name)
    for (_, *rest), names in groups.items():
        yield _merged(names), str(len(names)), *rest


def _merged(names: Sequence[str]) -> str:
    """The first name, with `*` for each number in which the names differ."""
    differs = (len(set(column)) > 1 for column in zip(*map(_NUMBER.findall, names), strict=False))
    return _NUMBER.sub(lambda number: "*" if next(differs) else number[0], names[0])


def _scheme(weight: Weight) -> str:
    name = f"{weight.scheme} or {weight.alternative}" if weight.alternative else weight.scheme
    notes = {"tensor": ", one scale", "other": ", scales on other axes"}
    return name + notes.get(weight.scales or "", "")


def _variables(types: Mapping[str, str | None]) -> str:
    groups: dict[tuple[str, str | None], list[str]] = {}
    for name, kind in types.items():
        groups.setdefault((_NUMBER.sub("*", name), kind), []).append(name)
    items = (
        " ".join(filter(None, (_merged(names), kind, f"({len(names)})" * (len(names) > 1))))
        for (_, kind), names in groups.items()
    )
    return ", ".join(item.replace(" ", "\xa0") for item in items) or "none shown"


def _table(header: Sequence[str], rows: Iterator[tuple[str, ...]]) -> Iterator[str]:
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (
            cell.rjust(width) if title.startswith(("count", "size")) else cell.ljust(width)
            for cell, width, title in zip(line, widths, header, strict=True)
        )
        yield "  " + "  ".join(cells).rstrip()


def _wrapped(label: str, text: str) -> list[str]:
    return wrapped(text, f"  {label}", "    " if label else "  ")
