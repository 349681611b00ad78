"""Recurrent layers. Sequences are [steps, batch, features]."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from quantlab.runtime.ops.activations import sigmoid_hard
from quantlab.runtime.ops.arguments import bad_choice, choose

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "hard_sigmoid": lambda x: sigmoid_hard(x, 0.2, 0.5),
    "linear": lambda x: x,
    "relu": torch.relu,
    "scaled_tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "sigmoid_hard": lambda x: sigmoid_hard(x, 0.2, 0.5),
    "tanh": torch.tanh,
}


def rnn(
    x: Tensor,
    initial_h: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias: Tensor | None = None,
    direction: str = "forward",
    output_sequence: bool = False,
    activation: str = "tanh",
) -> tuple[Tensor, Tensor]:
    _check_shapes(x, initial_h)
    activate = _activation(activation)
    h, history = initial_h, []
    for step in F.linear(_in_order(x, direction), weight_ih, bias):
        h = activate(torch.addmm(step, h, weight_hh.T))
        history.append(h)
    return _output(history, output_sequence), h


def gru(
    x: Tensor,
    initial_h: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias: Tensor | None = None,
    direction: str = "forward",
    output_sequence: bool = False,
    recurrent_activation: str = "sigmoid",
    activation: str = "tanh",
    reset_after: bool = False,
    input_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The gates are stacked as reset, output, update. `reset_after` gives PyTorch's GRU."""
    _check_shapes(x, initial_h)
    gate, activate = _activation(recurrent_activation), _activation(activation)
    w_reset, w_output, w_update = weight_hh.chunk(3)
    b_reset, b_output, b_update = (None, None, None) if bias is None else bias.chunk(3)
    h, history = initial_h, []
    for step in F.linear(_in_order(x, direction), weight_ih, input_bias):
        x_reset, x_output, x_update = step.chunk(3, -1)
        reset = gate(x_reset + F.linear(h, w_reset, b_reset))
        update = gate(x_update + F.linear(h, w_update, b_update))
        if reset_after:
            recalled = reset * F.linear(h, w_output, b_output)
        else:
            recalled = F.linear(reset * h, w_output, b_output)
        h = torch.lerp(activate(x_output + recalled), h, update)
        history.append(h)
    return _output(history, output_sequence), h


def lstm(
    x: Tensor,
    initial_h: Tensor,
    initial_c: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias: Tensor | None = None,
    peephole: Tensor | None = None,
    weight_ih_back: Tensor | None = None,
    weight_hh_back: Tensor | None = None,
    bias_back: Tensor | None = None,
    peephole_back: Tensor | None = None,
    direction: str = "forward",
    output_sequence: bool = False,
    recurrent_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    activation: str = "tanh",
    clip: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gates are stacked as input, forget, output, cell."""
    _check_shapes(x, initial_h, initial_c)
    gate, squash, activate = map(_activation, (recurrent_activation, cell_activation, activation))

    def run(
        steps: Tensor, h: Tensor, c: Tensor, weight: Tensor, peeps: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        history = []
        peep_i, peep_f, peep_o = (None, None, None) if peeps is None else peeps.chunk(3)
        for step in steps:
            i, f, o, z = torch.addmm(step, h, weight.T).chunk(4, -1)
            c = gate(_peep(f, peep_f, c)) * c + gate(_peep(i, peep_i, c)) * squash(z)
            c = c if clip is None else c.clamp(-clip, clip)
            h = gate(_peep(o, peep_o, c)) * activate(c)
            history.append(h)
        return _output(history, output_sequence), h, c

    if direction != "bidirectional":
        steps = F.linear(_in_order(x, direction), weight_ih, bias)
        return run(steps, initial_h, initial_c, weight_hh, peephole)
    if weight_ih_back is None or weight_hh_back is None:
        raise ValueError("a bidirectional lstm needs weight_ih_back and weight_hh_back")
    (h, h_back), (c, c_back) = initial_h.chunk(2, -1), initial_c.chunk(2, -1)
    y, h, c = run(F.linear(x, weight_ih, bias), h, c, weight_hh, peephole)
    steps = F.linear(x.flip(0), weight_ih_back, bias_back)
    y_back, h_back, c_back = run(steps, h_back, c_back, weight_hh_back, peephole_back)
    y = torch.cat([y, y_back.flip(0)], -1)
    return y, torch.cat([h, h_back], -1), torch.cat([c, c_back], -1)


def _check_shapes(x: Tensor, *states: Tensor) -> None:
    if x.ndim != 3 or not len(x) or any(state.shape[:-1] != x.shape[1:2] for state in states):
        raise ValueError(
            "it needs an input of [steps, batch, features] with a step or more, and states of "
            f"[batch, hidden], but got {[list(tensor.shape) for tensor in (x, *states)]}"
        )


def _activation(name: str) -> Callable[[Tensor], Tensor]:
    return choose("activation", name.lower(), _ACTIVATIONS)


def _in_order(x: Tensor, direction: str) -> Tensor:
    if direction not in ("forward", "reverse"):
        raise bad_choice("direction", direction, ("forward", "reverse"))
    return x if direction == "forward" else x.flip(0)


def _peep(gate: Tensor, weight: Tensor | None, cell: Tensor) -> Tensor:
    return gate if weight is None else gate + weight * cell


def _output(history: list[Tensor], output_sequence: bool) -> Tensor:
    return torch.stack(history if output_sequence else history[-1:])
