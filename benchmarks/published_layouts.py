"""A Llama-like model in the layouts that ANEMLL publishes, converted by coremltools alone.

Weights are 1x1 convolutions, all layers share one stacked state, and the caller gives positions
and the mask.
"""

from pathlib import Path
from typing import Any

import coremltools as ct
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from quantlab.support.quiet import silenced

_PIECES = 8


class _Wrapper(torch.nn.Module):
    """Embeds if it `is_first`, runs `layers`, and gives logits in pieces if it `is_last`."""

    kv_cache_0: Tensor

    def __init__(self, lm: Any, layers: range, length: int, is_first: bool, is_last: bool) -> None:
        super().__init__()
        self.lm, self.layers, self.is_first, self.is_last = lm, layers, is_first, is_last
        config = lm.config
        self.tables = [t[0] for t in lm.model.rotary_emb(torch.ones(1), torch.arange(length)[None])]
        self.heads, self.width = config.num_key_value_heads, self.tables[0].shape[-1]
        shape = 2 * config.num_hidden_layers, self.heads, length, self.width
        self.register_buffer("kv_cache_0", torch.zeros(shape))

    def forward(self, x: Tensor, *places: Tensor) -> Any:
        model = self.lm.model
        x = model.embed_tokens(x) if self.is_first else x
        for index in self.layers:
            layer, mlp = model.layers[index], model.layers[index].mlp
            x = x + self._attend(index, layer.input_layernorm(x), *places)
            h = layer.post_attention_layernorm(x)
            h = F.silu(_dense(mlp.gate_proj.weight, h)) * _dense(mlp.up_proj.weight, h)
            x = x + _dense(mlp.down_proj.weight, h)
        if not self.is_last:
            return x
        return tuple(_dense(rows, model.norm(x)) for rows in self.lm.lm_head.weight.chunk(_PIECES))

    def _attend(self, index: int, x: Tensor, positions: Tensor, mask: Tensor, at: Tensor) -> Tensor:
        own, count, half = self.lm.model.layers[index].self_attn, len(positions), self.width // 2
        q, k, v = (
            _dense(linear.weight, x).reshape(1, count, -1, self.width).transpose(1, 2)
            for linear in (own.q_proj, own.k_proj, own.v_proj)
        )
        cos, sin = (table.index_select(0, positions) for table in self.tables)
        q, k = (t * cos + torch.cat([-t[..., half:], t[..., :half]], -1) * sin for t in (q, k))
        held = []
        for row, new in ((2 * index, k), (2 * index + 1, v)):
            self.kv_cache_0[row : row + 1, :, at : at + count] = new
            cache = self.kv_cache_0[row : row + 1, :, None].repeat(
                1, 1, own.num_key_value_groups, 1, 1
            )
            held.append(cache.flatten(1, 2))
        shares = (q @ held[0].transpose(2, 3) * own.scaling + mask).softmax(-1)
        return _dense(own.o_proj.weight, (shares @ held[1]).transpose(1, 2).flatten(2))


def _dense(weight: Tensor, x: Tensor) -> Tensor:
    return F.conv2d(x.transpose(1, 2)[:, :, None], weight[..., None, None])[:, :, 0].transpose(1, 2)


def _write(out: Path, module: _Wrapper, count: int, length: int) -> None:
    first = (1, count) if module.is_first else (1, count, module.lm.config.hidden_size)
    shapes = {"input_ids" if module.is_first else "hidden_states": first}
    states = []
    if module.layers:
        shapes |= {
            "position_ids": (count,),
            "causal_mask": (1, 1, count, length),
            "current_pos": (1,),
        }
        cache = ct.TensorType(shape=module.kv_cache_0.shape, dtype=np.float16)
        states.append(ct.StateType(cache, name="kv_cache_0"))
    types = {name: np.float16 if len(shape) > 2 else np.int32 for name, shape in shapes.items()}
    example = [
        torch.zeros(s, dtype=torch.float32 if len(s) > 2 else torch.int32) for s in shapes.values()
    ]
    pieces = [f"logits{number + 1}" for number in range(_PIECES)]
    with silenced(), torch.no_grad():
        ct.convert(
            torch.jit.trace(module.eval(), example, check_trace=False),
            inputs=[ct.TensorType(name, shape, types[name]) for name, shape in shapes.items()],
            outputs=[
                ct.TensorType(n) for n in (pieces if module.is_last else ["output_hidden_states"])
            ],
            states=states,
            minimum_deployment_target=ct.target.iOS18,
            skip_model_load=True,
        ).save(str(out))


def write_chunked(lm: Any, out: Path, length: int, count: int) -> None:
    """One package that takes `count` tokens a call."""
    layers = range(lm.config.num_hidden_layers)
    _write(out, _Wrapper(lm, layers, length, True, True), count, length)


def write_parts(lm: Any, out: Path, length: int) -> None:
    """A folder of embeddings, two chunks of layers and a head, for one token a call."""
    total = lm.config.num_hidden_layers
    parts = {
        "embeddings": (range(0), True, False),
        "FFN_PF_chunk_01of02": (range(total // 2), False, False),
        "FFN_PF_chunk_02of02": (range(total // 2, total), False, False),
        "lm_head": (range(0), False, True),
    }
    out.mkdir()
    for name, (layers, *ends) in parts.items():
        _write(out / f"llama_{name}.mlpackage", _Wrapper(lm, layers, length, *ends), 1, length)
