"""How each input of a decoder will be fed, when it is scored."""

from contextlib import suppress
from dataclasses import replace

from quantlab.mil.package import Package
from quantlab.models.inspect.report import Report
from quantlab.support.errors import InputError

_ATTENTIONS = {"softmax", "exp", "scaled_dot_product_attention"}


def with_feeding(report: Report, package: Package) -> Report:
    """Any other kind of model is left as it is."""
    if not _is_language_model(report, package):
        return report
    inputs = [name for function in package.functions for name in function.inputs]
    if len(inputs) == 1:
        return replace(report, feeding={inputs[0]: "the tokens"})

    from quantlab.runtime.model import Model
    from quantlab.tasks.decoding.find import find_interface
    from quantlab.tasks.decoding.interface import DoubtError, feeding
    from quantlab.tasks.speech.encoder_decoder import find_parts

    try:
        model, given = Model(package, device="cpu"), dict[str, str]()
        with suppress(InputError):  # Only a speech model has an encoder.
            _, model, given = find_parts(model)
        interface = find_interface(model, given=given)
    except DoubtError as error:
        unknown = [*report.unknown, f"How it is fed: {error.problem}"]
        return replace(
            report, feeding=feeding(error.parts), interface=error.section, unknown=unknown
        )
    except InputError as error:
        return replace(report, unknown=[*report.unknown, f"How it is fed: {error}"])
    inferred = [*report.inferred, interface.describe()]
    return replace(report, feeding=feeding(interface.parts), inferred=inferred)


def _is_language_model(report: Report, package: Package) -> bool:
    """Whether it attends, and its embedding has about as many rows as some head, or all heads."""
    if task := package.metadata.get("quantlab.task"):
        return task == "causal-lm" or len(package.parts) > 1
    if _ATTENTIONS.isdisjoint(report.ops):
        return False

    def rows(role: str) -> list[int]:
        return [w.site.layout.rows for w in report.weights if w.site and role in w.roles]

    heads = [*rows("head"), sum(rows("head"))]
    return any(abs(table - head) <= table / 10 for table in rows("embedding") for head in heads)
