"""Whether a row of results is worse than the float model's, and whether it is poor."""

from collections.abc import Iterator

from quantlab.runs.reports.metrics import METRICS, Cells, change, metric_of, number, present

POOR = {
    "kl": 0.2,
    "top1": 0.9,
    "cosine": 0.98,
    "recall": 0.8,
    "rank_agreement": 0.95,
    "sqnr_db": 15,
}
"""Past these, a package is called poor. They are rules of thumb, with no use in view."""

POOR_CHANGE = {"perplexity": 15, "wer": 2, "accuracy": 2, "spearman": 0.02, "mrr": 0.02}
"""The same for a paired change, in the report's units. It counts only if it is measurable."""


def is_worse(row: Cells) -> bool | None:
    """Whether a paired score is measurably worse, or changed if nobody said which way is better.
    None if no score can tell."""
    verdicts = []
    for name in present([row]):
        value, ends = change(name, row) or (None, None)
        if value is not None and (number(row, "samples") or 0) > 1:
            ends = ends or (value, value)  # Every sample changed alike.
        if ends is not None:
            is_loss = metric_of(name, row).is_loss
            rose, fell = ends[0] > 0, ends[1] < 0
            verdicts.append(rose or fell if is_loss is None else rose if is_loss else fell)
    return any(verdicts) if verdicts else None


def has_bounds(row: Cells) -> bool:
    """Whether the rules of thumb cover the row's leading metric."""
    return any(
        name in POOR or (name in POOR_CHANGE and change(name, row)) for name in present([row])[:1]
    )


def may_be_poor(row: Cells) -> bool:
    """Whether a change, or its interval, reaches past its rule of thumb."""
    for name, most in POOR_CHANGE.items():
        value, ends = change(name, row) or (0, None)
        if any((own if METRICS[name].is_loss else -own) > most for own in ends or [value]):
            return True
    return False


def faults(row: Cells) -> Iterator[str]:
    for name, most in POOR_CHANGE.items():
        metric, (value, ends) = METRICS[name], change(name, row) or (0, None)
        sign = 1 if metric.is_loss else -1
        if sign * value > most and all(sign * end > 0 for end in ends or ()):
            steps = f" {metric.steps}" if metric.steps.isalpha() else metric.steps
            yield f"{metric.label} is {abs(value):.3g}{steps} worse than the float model's"
    for name, bound in POOR.items():
        metric, found = METRICS[name], number(row, name)
        # Text often has several likely next tokens, so good language models differ in their first.
        if found is None or (name == "top1" and "perplexity" in row):
            continue
        if found > bound if metric.is_loss else found < bound:
            yield (
                f"{metric.label} against the float model is {found:{metric.style}}"
                f"{' ' * bool(metric.unit)}{metric.unit}, where {bound:{metric.style}} is fair"
            )
