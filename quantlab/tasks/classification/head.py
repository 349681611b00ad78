"""Find a text classifier's inputs, and the output that holds its classes' scores."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from quantlab.mil.constexpr import constant_value
from quantlab.runtime.model import Model
from quantlab.tasks.calls import last_op, unfit
from quantlab.tasks.names import Names
from quantlab.tasks.runner import Outputs, whole
from quantlab.tasks.token_inputs import TokenInputs, find_token_inputs


@dataclass(frozen=True)
class Head:
    """`squashing` is the type of the op that gives `output`. `classes` are the package's own."""

    inputs: TokenInputs
    output: str
    count: int
    squashing: str | None
    classes: Sequence[str] = ()

    def logits(self, outputs: Outputs) -> Tensor:
        """[1, classes], from probabilities if the package gives those."""
        scores = whole(outputs[self.output]).reshape(-1, self.count)[:1]
        if self.squashing == "softmax":
            return scores.clamp(min=torch.finfo(scores.dtype).tiny).log()
        return scores.logit(1e-7) if self.squashing == "sigmoid" else scores


def find_head(model: Model, names: Names | None = None) -> Head:
    inputs, function = find_token_inputs(model, names), model.executors[-1].function
    classify = next((op for op in function.block.ops if op.type == "classify"), None)
    if inputs and classify:
        labels = constant_value(function, classify.argument("classes"))
        assert labels is not None
        squashing = last_op(model, str(classify.argument("probabilities")))
        return Head(
            inputs, list(classify.outputs)[1], labels.size, squashing, [*map(str, labels.flat)]
        )
    counts = {
        name: shape[-1]
        for name, kind in model.outputs.items()
        if kind.kind == "tensor" and kind.dtype.is_float and (shape := kind.shape)
        if shape[-1] and all(size == 1 for size in shape[1:-1])
    }
    output = (names and names.logits) or (next(iter(counts)) if len(counts) == 1 else "logits")
    if not inputs or output not in counts:
        raise unfit(model, "text-classification", "tokens and a mask to a score for each class")
    return Head(inputs, output, counts[output], last_op(model, output))
