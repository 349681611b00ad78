"""The report on an ML Program: a package, a compiled model, or its text alone."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from quantlab.mil.blobs import ALIGNMENT
from quantlab.mil.package import Package
from quantlab.mil.pairs import recorded_reasons
from quantlab.mil.program import Function
from quantlab.mil.text.salvage import UNNAMED, SalvagedProgram, salvage
from quantlab.mil.text.tokens import Source
from quantlab.mil.upgrade import upgrade
from quantlab.mil.validate import validate_program
from quantlab.mil.values import AbsentWeights
from quantlab.models.inspect.activations import count_inputs, float_ops
from quantlab.models.inspect.dump import read_functions
from quantlab.models.inspect.hazards import find_hazards, lookalikes
from quantlab.models.inspect.neural_engine import Finding, neural_engine_findings, text_findings
from quantlab.models.inspect.offsets import Recovery, recover
from quantlab.models.inspect.report import Report, Signature, Weight, named
from quantlab.models.inspect.weights import ZeroPoints, describe, inferred_tables
from quantlab.support.amounts import counted
from quantlab.weights.sites import MIN_ELEMENTS, survey_functions
from quantlab.weights.sites.parts import in_part, survey_parts
from quantlab.weights.sites.stored import chain, literal_bytes, weight_bytes

_NO_FILE = (
    "What the weight file holds: it is empty, missing or a Git LFS pointer, so sizes come from "
    "the program. Other commands need the file; run `git lfs pull`, or copy the model again."
)
_NO_VALUES = (
    "The values of the weights, which are in a weight file: so their quality, the method that "
    "chose them, whether a stored mask is infinite, and whether two are equal."
)


def inspect_package(package: Package, format_name: str) -> Report:
    functions = {
        f"{stage.name}/{name}" if stage.name else name: function
        for stage in package.stages
        for name, function in stage.functions.items()
    }
    try:
        limits = neural_engine_findings(package)
        report = _report(str(package.path), format_name, functions, Recovery(), limits)
    except (ArithmeticError, LookupError, StopIteration, TypeError, ValueError):
        # An invalid package is still worth describing, so it is validated only if that fails.
        validate_program(upgrade(package, package.os))
        raise
    report = replace(report, float_ops=float_ops(package.functions, recorded_reasons(package)))
    unknown = [
        f"The stage '{stage.name}' ({stage.kind}) is not an ML Program, and is left out."
        for stage in package.stages
        if not stage.functions
    ]
    if not isinstance(package.blobs, AbsentWeights):
        return replace(report, weight_bytes=weight_bytes(package), unknown=unknown)
    unknown += [_NO_FILE, _NO_VALUES, *_possible_ties(report.weights)]
    size = ALIGNMENT + literal_bytes(package.literals())
    return replace(report, weight_bytes=size, unknown=unknown)


def inspect_parts(package: Package, source: str) -> Report:
    """A folder's packages as one model. Functions and weights are named after their parts."""
    reports = {name: inspect_package(part, "package") for name, part in package.parts.items()}
    if len(reports) == 1:
        return reports[""]

    def notes(kind: str) -> list[str]:
        return [f"{name}: {note}" for name, own in reports.items() for note in getattr(own, kind)]

    sites = {site.name: site for site in survey_parts(package).sites}

    def renamed(part: str, weight: Weight) -> Weight:
        site = sites[in_part(part, weight.name)]
        return replace(weight, name=site.name, roles=site.roles, site=site)

    return Report(
        source,
        "folder of packages",
        {in_part(n, f): kind for n, own in reports.items() for f, kind in own.functions.items()},
        dict(sum((Counter(own.ops) for own in reports.values()), Counter[str]()).most_common()),
        [renamed(name, weight) for name, own in reports.items() for weight in own.weights],
        os=package.os,
        weight_bytes=sum(own.weight_bytes or 0 for own in reports.values()),
        warnings=notes("warnings"),
        inferred=notes("inferred"),
        unknown=notes("unknown"),
        unlisted=sum(own.unlisted for own in reports.values()),
        activations=count_inputs(package.functions),
        float_ops={
            in_part(n, op): why for n, own in reports.items() for op, why in own.float_ops.items()
        },
    )


def inspect_text(text: str, name: str, format_name: str) -> Report:
    tree = salvage(Source(text, name))
    dumped, recovery = read_functions(tree, {}), Recovery()
    if tree.is_stripped:
        recovery = recover(dumped.functions)
        dumped = read_functions(tree, recovery.restored)
    limits = text_findings(dumped.functions, text)
    report = _report(name, format_name, {f.name: f for f in dumped.functions}, recovery, limits)
    literals = [c for f in dumped.functions for op in f.ops for c in op.literals()]
    declared = {f.name: [variable.name for variable in f.inputs] for f in tree.functions}
    missing = [n for f in dumped.functions for n in f.inputs if n not in declared[f.name]]
    signatures = {
        function: replace(s, inputs={n: t for n, t in s.inputs.items() if n in declared[function]})
        for function, s in report.functions.items()
    }
    unknown = list(_losses(tree, dumped.skipped, missing))
    if tree.is_stripped:
        unknown += _unknown_without_types(report.weights)
    if any(constant.blob for constant in literals):
        unknown.append(_NO_VALUES)
    unknown += _possible_ties(report.weights)
    inferred = [*_inferred_without_types(report, tree, recovery), *report.inferred]
    return replace(
        report,
        functions=signatures,
        weight_bytes=ALIGNMENT + literal_bytes(literals),
        truncated=tree.is_cut_off or bool(dumped.skipped or missing),
        inferred=inferred,
        unknown=unknown,
    )


def _report(
    source: str,
    format_name: str,
    functions: Mapping[str, Function],
    recovery: Recovery,
    limits: Sequence[Finding],
) -> Report:
    listed = list(functions.values())
    sites = survey_functions(listed).sites
    zero_points = ZeroPoints(sites)
    weights = [describe(site, zero_points, recovery) for site in sites]
    covered = {link for site in sites for pair in site.definitions for link in chain(*pair)}
    unlisted = sum(
        op.type not in ("const", "constexpr_cast")
        and not any(reader.is_constant for reader, _ in function.consumers(op.output))
        for function in listed
        for op in function.ops
        if op.is_constant and op not in covered
    )
    warnings = [*find_hazards(listed, weights), *map(str, limits)]
    return Report(
        source,
        format_name,
        {name: _signature(function) for name, function in functions.items()},
        dict(Counter(op.type for function in listed for op in function.ops).most_common()),
        weights,
        os=max((function.os for function in listed), default=None),
        warnings=warnings,
        inferred=[*zero_points.inferences(), *inferred_tables(sites)],
        unlisted=unlisted,
        activations=count_inputs(listed),
        float_ops=float_ops(listed, {}),
    )


def _signature(function: Function) -> Signature:
    def typed(names: Sequence[str]) -> dict[str, str | None]:
        types = {name: function.types[name] for name in names}
        return {name: None if t.shape is None else str(t) for name, t in types.items()}

    return Signature(typed(list(function.inputs)), typed(function.block.outputs))


def _losses(tree: SalvagedProgram, skipped: int, missing: Sequence[str]) -> Iterator[str]:
    if not tree.version or any(function.name == UNNAMED for function in tree.functions):
        yield "What came before the text starts: it has lost its beginning."
    if tree.is_cut_off:
        yield (
            "What is missing: the text is cut off, so the counts are of the part that is there, "
            "and roles near the cut may be wrong."
        )
    if skipped:
        yield f"What {counted(skipped, 'damaged statement')} said."
    if missing:
        yield f"What defines {counted(len(missing), 'variable')} in use: {named(missing)}."


def _possible_ties(weights: Sequence[Weight]) -> list[str]:
    return [
        f"Whether the embedding '{embedding.name}' and the head '{head.name}', of one size, are "
        "a tied weight that is stored twice."
        for embedding, head in lookalikes(weights)
    ]


def _inferred_without_types(
    report: Report, tree: SalvagedProgram, recovery: Recovery
) -> Iterator[str]:
    if any(not function.opset for function in tree.functions):
        yield f"The opset is lost; iOS {report.os} is the oldest that has the ops in the text."
    if not tree.is_stripped:
        return
    yield "The <...> types were stripped. Float types are read from casts and names."
    if shaped := sum(weight.shape is not None for weight in report.weights):
        yield (
            f"The shapes of {counted(shaped, 'weight')} are recovered from the gaps between blob "
            "offsets: scales or biases give the rows, and the rest of the size gives the columns."
        )
    doubts = {
        "Padding lets a few shapes fit {}; the roundest is given.": recovery.rounded,
        "The kernels of {} cannot be told from their inputs, and count as 1.": recovery.folded,
        "The codes of {} could have 4 bits or 8; the likelier is given.": recovery.assumed_bits,
    }
    for text, keys in doubts.items():
        doubted = {name for _, name in keys}
        if found := [weight.name for weight in report.weights if weight.name in doubted]:
            yield text.format(f"{counted(len(found), 'weight')} ({named(found)})")


def _unknown_without_types(weights: Sequence[Weight]) -> Iterator[str]:
    yield "The types and shapes of inputs, outputs and activations."
    pairs = Counter((w.scheme, w.alternative) for w in weights if w.alternative)
    for (scheme, alternative), count in pairs.items():
        yield (
            f"The signedness of {counted(count, 'weight')}: they are listed as {scheme}, and "
            f"{alternative} would look the same."
        )
    if shapeless := [weight.name for weight in weights if weight.shape is None]:
        yield f"The shapes of {counted(len(shapeless), 'weight')}: {named(shapeless)}."
    yield (
        f"Which float constants of {MIN_ELEMENTS:,} elements or more are tables or masks; only "
        "those that are used as weights, or compressed, are listed."
    )
