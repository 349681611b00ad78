"""One tiny decoder written in the ways that real packages are, and the same in plain torch.

Inputs have names that give nothing away.
"""

from dataclasses import dataclass
from itertools import zip_longest

import coremltools as ct
import numpy as np
import torch
from builders import DTYPES, build, mb, normal

SLOTS, VOCABULARY, WIDTH, HEADS, LAYERS = 12, 256, 48, 3, 2
SIZE = WIDTH // HEADS


def _weight(seed, *shape, scale=0.2):
    return normal(*shape, seed=seed, scale=scale).astype(np.float32)


EMBEDDING, PLACES = _weight(0, VOCABULARY, WIDTH), _weight(1, SLOTS, WIDTH)
WEIGHTS = [[_weight(10 * n + i, WIDTH, WIDTH) for i in range(4)] for n in range(1, LAYERS + 1)]


def expected_logits(tokens, *windows):
    """`windows` are those of the first layers."""
    x = torch.tensor(EMBEDDING[tokens] + PLACES[: len(tokens)])
    distance = torch.arange(len(x))[:, None] - torch.arange(len(x))
    for layer, window in zip_longest(WEIGHTS, windows, fillvalue=SLOTS):
        q, k, v = ((x @ torch.tensor(w).T).view(-1, HEADS, SIZE).transpose(0, 1) for w in layer[:3])
        scores = (q @ k.mT / SIZE**0.5).masked_fill((distance < 0) | (distance >= window), -1e9)
        x = x + (scores.softmax(-1) @ v).transpose(0, 1).flatten(1) @ torch.tensor(layer[3]).T
    return x @ torch.tensor(EMBEDDING).T


@dataclass(frozen=True)
class Style:
    """`mask` and `hot` are the kinds of the attention and update masks, if they are inputs.

    The input `a` is the position of a call's first token, plus `ahead`. With `short`, the first
    layer has its own mask `f`, its own ring position `g`, and a cache of that many slots. `extra`
    is the shape of an input `h`, which scales the hidden states if it `is_read`.
    """

    write: str = "one-hot"
    store: str = "stacked"
    mask: str | None = None
    hot: str | None = None
    count: int = 1
    position: tuple = (1,)
    ahead: int = 0
    short: int | None = None
    short_write: str = "slice"
    attention: str = "plain"
    head: str = "whole"
    conv: bool = False
    extra: tuple | None = None
    is_read: bool = False
    layers: tuple = tuple(range(LAYERS))
    embeds: bool = True

    def keys(self, slots, write):
        return slots + self.count * (write in ("append", "prepend", "outgrow"))


def step_decoder(path, **options):
    style = Style(**options)
    count, inputs = style.count, {}
    if style.layers:
        inputs["a"] = (style.position, "int32")
    inputs["b"] = ((1, count), "int32") if style.embeds else ((1, count, WIDTH), "fp32")
    if style.mask:
        inputs["c"] = ((1, 1, count, style.keys(SLOTS, style.write)), "fp32")
    if style.hot:
        inputs["d"] = ((1, 1, SLOTS, count), "fp32")
    if style.short:
        inputs["f"] = ((1, 1, count, style.keys(style.short, style.short_write)), "fp32")
        inputs["g"] = ((1,), "int32")
    if style.extra:
        inputs["h"] = (style.extra, "fp32")
    is_stacked = "stacked" in style.store
    for index in range((2 if is_stacked else 2 * LAYERS) if style.layers else 0):
        shape = (1, HEADS, style.short if style.short and index < 2 else SLOTS, SIZE)
        shape = (LAYERS, *shape) if is_stacked else shape
        is_state = "state" in style.store
        inputs[f"e{index}"] = (
            mb.StateTensorSpec(shape, DTYPES["fp16"]) if is_state else (shape, "fp32")
        )

    def body(*values):
        return _body(style, dict(zip(inputs, values, strict=True)))

    # coremltools reads the inputs' names from the function's code.
    names = ", ".join(inputs)
    return build(
        path, eval(f"lambda {names}: body({names})", {"body": body}), list(inputs.values())
    )


def _body(style, given):
    has_table = style.embeds or style.head in ("whole", "last", "channels first")
    table = mb.const(val=EMBEDDING, name="embedding") if has_table else None
    x = mb.gather(x=table, indices=given["b"]) if style.embeds else given["b"]
    is_stacked = "stacked" in style.store
    if style.layers:
        start = mb.reshape(x=mb.sub(x=given["a"], y=style.ahead), shape=[1])
        positions = mb.add(x=start, y=np.arange(style.count, dtype=np.int32))
    if 0 in style.layers:
        x = mb.add(x=x, y=mb.gather(x=PLACES, indices=positions))
    x = mb.mul(x=x, y=given["h"]) if style.is_read else x
    results = {}
    for layer in style.layers:
        is_short = style.short and layer == 0
        write = style.short_write if is_short else style.write
        slot = given["g"] if is_short else start
        q, *new = (_heads(x, w, style) for w in WEIGHTS[layer][:3])
        full = []
        for side, update in enumerate(new):
            index = side if is_stacked else 2 * layer + side
            held = given[f"e{index}"]
            if "state" in style.store:
                hot = _one_hot(held, slot, given.get("d"), style) if write == "in place" else None
                full.append(_through_state(held, update, slot, layer, hot))
                continue
            old = _layer(held, layer) if is_stacked else held
            if write == "apart":
                full.append((old, update))
                results.setdefault(index, []).append(update)
                continue
            full.append(
                _write(write, old, update, slot, _one_hot(old, slot, given.get("d"), style))
            )
            kept = _last(full[-1], old.shape[2]) if write == "outgrow" else full[-1]
            results.setdefault(index, []).append(update if style.store == "by caller" else kept)
        attended = _attend(q, *full, positions, given.get("f" if is_short else "c"), style)
        rows = mb.reshape(x=mb.transpose(x=attended, perm=[0, 2, 1, 3]), shape=[1, -1, WIDTH])
        x = mb.add(x=x, y=mb.linear(x=rows, weight=WEIGHTS[layer][3]))
    caches = [mb.stack(values=r, axis=0) if is_stacked else r[0] for r in results.values()]
    return *caches[::-1], *_head(x, table, style)


def _head(x, table, style):
    if style.head == "none":
        return [mb.identity(x=x, name="hidden")]
    if style.head in ("whole", "last"):
        x = x if style.head == "whole" else mb.slice_by_size(x=x, begin=[0, -1, 0], size=[1, 1, -1])
        return [mb.linear(x=x, weight=table)]
    if style.head == "channels first":
        return [mb.expand_dims(x=mb.matmul(x=table, y=x, transpose_y=True), axes=[2])]
    pieces = [
        mb.linear(x=x, weight=rows, name=f"out{number}")
        for number, rows in enumerate(np.array_split(EMBEDDING, 11), 1)
    ]
    if style.head == "split":
        return sorted(pieces, key=lambda piece: piece.name)
    picks = (mb.reduce_argmax, mb.reduce_max)
    return [
        mb.concat(values=[pick(x=piece, **{key: axis}) for piece in pieces], axis=0)
        for pick, key, axis in zip(picks, ("axis", "axes"), (-1, [-1]), strict=True)
    ]


def _heads(x, weight, style):
    if style.conv:
        channels = mb.expand_dims(x=mb.transpose(x=x, perm=[0, 2, 1]), axes=[2])
        y = mb.reshape(
            x=mb.conv(x=channels, weight=weight[..., None, None]), shape=[1, HEADS, SIZE, -1]
        )
        return mb.transpose(x=y, perm=[0, 1, 3, 2])
    y = mb.reshape(x=mb.linear(x=x, weight=weight), shape=[1, -1, HEADS, SIZE])
    return mb.transpose(x=y, perm=[0, 2, 1, 3])


def _layer(stacked, layer):
    first = [True, False, False, False, False]
    return mb.slice_by_index(
        x=stacked,
        begin=[layer, 0, 0, 0, 0],
        end=[layer + 1, *stacked.shape[1:]],
        squeeze_mask=first,
    )


def _last(joined, slots):
    return mb.slice_by_size(x=joined, begin=[0, 0, joined.shape[2] - slots, 0], size=[-1] * 4)


def _bounds(slot, count, before=(), after=()):
    begin = mb.concat(values=[[*before, 0, 0], slot, [0]], axis=0)
    return {
        "begin": begin,
        "end": mb.concat(values=[[*after, 1, HEADS], mb.add(x=slot, y=count), [SIZE]], axis=0),
    }


def _one_hot(cache, slot, given, style):
    """[1, 1, slots, tokens]"""
    if given is not None:
        return mb.sub(x=1.0, y=given) if style.hot == "keep" else given
    ahead = np.arange(cache.shape[-2])[:, None] - np.arange(style.count)
    return mb.cast(x=mb.equal(x=ahead[None, None].astype(np.int32), y=slot), dtype="fp32")


def _through_state(state, update, slot, layer, hot):
    old, update = mb.read_state(input=state), mb.cast(x=update, dtype="fp16")
    if hot is not None:
        hot = mb.cast(x=hot, dtype="fp16")
        kept = mb.mul(x=old, y=mb.sub(x=np.float16(1), y=hot))
        new = mb.add(x=mb.coreml_update_state(state=state, value=kept), y=mb.mul(x=update, y=hot))
    elif old.rank == 4:
        new = mb.slice_update(x=old, update=update, **_bounds(slot, update.shape[2]))
    else:
        bounds = _bounds(slot, update.shape[2], [layer], [layer + 1])
        new = mb.slice_update(x=old, update=update, squeeze_mask=[True, *[False] * 4], **bounds)
    new = mb.coreml_update_state(state=state, value=new)
    return mb.cast(x=new if old.rank == 4 else _layer(new, layer), dtype="fp32")


def _write(write, old, update, slot, one_hot):
    count = update.shape[2]
    match write:
        case "one-hot":
            kept = mb.mul(x=old, y=mb.sub(x=1.0, y=one_hot))
            return mb.add(x=kept, y=mb.mul(x=update, y=one_hot))
        case "added":
            return mb.add(x=mb.mul(x=one_hot, y=update), y=old)
        case "blend":
            return mb.add(x=old, y=mb.mul(x=one_hot, y=mb.sub(x=update, y=old)))
        case "matrix":
            kept = mb.sub(x=1.0, y=mb.reduce_sum(x=one_hot, axes=[-1], keep_dims=True))
            return mb.add(x=mb.mul(x=old, y=kept), y=mb.matmul(x=one_hot, y=update))
        case "select":
            spread = mb.tile(x=update, reps=[1, 1, old.shape[2], 1])
            return mb.select(cond=mb.cast(x=one_hot, dtype="bool"), a=spread, b=old)
        case "slice":
            return mb.slice_update(x=old, update=update, **_bounds(slot, count))
        case "first slot":
            return mb.slice_update(x=old, update=update, **_bounds(mb.mul(x=slot, y=0), count))
        case "scatter":
            slots = mb.add(x=slot, y=np.arange(count, dtype=np.int32))
            return mb.scatter(data=old, indices=slots, updates=update, axis=2, mode="update")
        case "scatter_along_axis":
            indices = mb.add(x=np.zeros(update.shape, np.int32), y=slot)
            return mb.scatter_along_axis(
                data=old, indices=indices, updates=update, axis=2, mode="update"
            )
        case "scatter_nd":
            heads = np.array([[0, head, 0] for head in range(HEADS)], np.int32)
            indices = mb.add(x=heads, y=mb.mul(x=slot, y=np.array([0, 0, 1], np.int32)))
            rows = mb.reshape(x=update, shape=[HEADS, SIZE])
            return mb.scatter_nd(data=old, indices=indices, updates=rows, mode="update")
        case "append" | "outgrow":
            return mb.concat(values=[old, update], axis=2)
        case "prepend":
            return mb.concat(values=[update, old], axis=2)
        case "shift":
            return _last(mb.concat(values=[old, update], axis=2), old.shape[2])
        case "unshift":
            joined = mb.concat(values=[update, old], axis=2)
            return mb.slice_by_size(x=joined, begin=[0] * 4, size=old.shape)


def _attend(q, keys, values, positions, given, style):
    mask = given
    if style.mask == "visible":
        mask = mb.mul(x=mb.sub(x=1.0, y=given), y=-1e4)
    elif given is None and style.attention != "unmasked":
        slots = np.arange(keys.shape[2], dtype=np.int32)
        seen = mb.less_equal(x=slots, y=mb.reshape(x=positions, shape=[-1, 1]))
        mask = mb.select(cond=seen, a=np.zeros(seen.shape, np.float32), b=-1e4)
    if style.write == "apart":
        old, new = (mb.matmul(x=mb.mul(x=q, y=SIZE**-0.5), y=k, transpose_y=True) for k in keys)
        shares = mb.softmax(x=mb.concat(values=[mb.add(x=old, y=mask), new], axis=3))
        pairs = zip(mb.split(x=shares, split_sizes=[SLOTS, 1], axis=3), values, strict=True)
        old, new = (mb.matmul(x=own, y=value) for own, value in pairs)
        return mb.add(x=old, y=new)
    if style.attention == "fused":
        return mb.scaled_dot_product_attention(query=q, key=keys, value=values, attn_mask=mask)
    if style.attention == "transposed":
        scores = mb.matmul(x=mb.mul(x=keys, y=SIZE**-0.5), y=q, transpose_y=True)
        scores = mb.add(x=scores, y=mb.transpose(x=mask, perm=[0, 1, 3, 2]))
        return mb.matmul(x=mb.softmax(x=scores, axis=2), y=values, transpose_x=True)
    scores = mb.mul(x=mb.matmul(x=q, y=keys, transpose_y=True), y=SIZE**-0.5)
    if style.mask == "hidden":
        scores = mb.select(cond=mb.cast(x=given, dtype="bool"), a=-1e4, b=scores)
    elif mask is not None:
        scores = mb.add(x=scores, y=mask)
    if style.attention != "spelt out":
        return mb.matmul(x=mb.softmax(x=scores), y=values)
    powers = mb.exp(x=mb.sub(x=scores, y=mb.reduce_max(x=scores, axes=[-1], keep_dims=True)))
    shares = mb.real_div(x=powers, y=mb.reduce_sum(x=powers, axes=[-1], keep_dims=True))
    return mb.matmul(x=shares, y=values)


def renamed(path, metadata=(), **names):
    """The package at `path`, with other names for its inputs."""
    model = ct.models.MLModel(str(path), skip_model_load=True)
    spec, out = model.get_spec(), path.with_stem(f"{path.stem}2")
    for old, new in names.items():
        ct.utils.rename_feature(spec, old, new)
    spec.description.metadata.userDefined.update(dict(metadata))
    ct.models.MLModel(spec, weights_dir=model.weights_dir, skip_model_load=True).save(str(out))
    return out
