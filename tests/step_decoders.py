"""One tiny decoder written in the ways that real packages are, and the same in plain torch.

Inputs have names that give nothing away.
"""

import numpy as np
import torch
from builders import DTYPES, build, mb, normal

SLOTS, VOCABULARY, WIDTH, HEADS, LAYERS = 12, 256, 48, 3, 2
SIZE = WIDTH // HEADS


def _weight(seed, *shape, scale=0.2):
    return normal(*shape, seed=seed, scale=scale).astype(np.float32)


EMBEDDING, PLACES = _weight(0, VOCABULARY, WIDTH), _weight(1, SLOTS, WIDTH)
WEIGHTS = [[_weight(10 * n + i, WIDTH, WIDTH) for i in range(4)] for n in range(1, LAYERS + 1)]


def expected_logits(tokens, window=SLOTS):
    x = torch.tensor(EMBEDDING[tokens] + PLACES[: len(tokens)])
    distance = torch.arange(len(x))[:, None] - torch.arange(len(x))
    for layer in WEIGHTS:
        q, k, v = ((x @ torch.tensor(w).T).view(-1, HEADS, SIZE).transpose(0, 1) for w in layer[:3])
        scores = (q @ k.mT / SIZE**0.5).masked_fill((distance < 0) | (distance >= window), -1e9)
        x = x + (scores.softmax(-1) @ v).transpose(0, 1).flatten(1) @ torch.tensor(layer[3]).T
    return x @ torch.tensor(EMBEDDING).T


def step_decoder(path, write="one-hot", store="stacked", mask=None, hot=None, **options):
    """`mask` and `hot` are the kinds of the attention and update masks, if they are inputs."""
    slots = options.get("ring", SLOTS)
    cache, keys = (1, HEADS, slots, SIZE), slots + (write == "append")
    inputs = {"a": (options.get("position", (1,)), "int32"), "b": ((1, 1), "int32")}
    if mask:
        inputs["c"] = ((1, 1, 1, keys), "fp32")
    if hot:
        inputs["d"] = ((1, 1, slots, 1), "fp32")
    count = 2 if store in ("stacked", "stacked state") else 2 * LAYERS
    shape = cache if count > 2 else (LAYERS, *cache)
    for index in range(count):
        is_state = "state" in store
        inputs[f"e{index}"] = (
            mb.StateTensorSpec(shape, DTYPES["fp16"]) if is_state else (shape, "fp32")
        )

    def body(*values):
        given = dict(zip(inputs, values, strict=True))
        counted = mb.sub(x=given["a"], y=1) if options.get("from_one") else given["a"]
        position = mb.reshape(x=counted, shape=[1])
        slot = mb.mod(x=position, y=slots)
        table = mb.const(val=EMBEDDING, name="embedding")
        x = mb.add(
            x=mb.gather(x=table, indices=given["b"]), y=mb.gather(x=PLACES, indices=position)
        )
        results = [[] for _ in range(count)]
        for layer, weights in enumerate(WEIGHTS):
            q, *new = (_heads(x, w, options.get("conv")) for w in weights[:3])
            full = []
            for side, update in enumerate(new):
                index = side if count == 2 else 2 * layer + side
                held = given[f"e{index}"]
                if "state" in store:
                    full.append(_through_state(held, update, slot, layer))
                    continue
                old = _layer(held, layer) if count == 2 else held
                full.append(_write(write, old, update, slot, given.get("d"), hot))
                results[index].append(update if store == "by caller" else full[-1])
            attended = _attend(q, *full, position, given.get("c"), mask, options)
            x = mb.add(
                x=x, y=mb.linear(x=mb.reshape(x=attended, shape=[1, 1, -1]), weight=weights[3])
            )
        caches = [mb.stack(values=r, axis=0) if count == 2 else r[0] for r in results[::-1] if r]
        return *caches, mb.linear(x=x, weight=table)

    # coremltools reads the inputs' names from the function's code.
    names = ", ".join(inputs)
    return build(
        path, eval(f"lambda {names}: body({names})", {"body": body}), list(inputs.values())
    )


def _heads(x, weight, is_conv):
    if is_conv:
        y = mb.conv(x=mb.reshape(x=x, shape=[1, WIDTH, 1, 1]), weight=weight[..., None, None])
    else:
        y = mb.linear(x=x, weight=weight)
    return mb.reshape(x=y, shape=[1, HEADS, 1, SIZE])


def _layer(stacked, layer):
    first = [True, False, False, False, False]
    return mb.slice_by_index(
        x=stacked,
        begin=[layer, 0, 0, 0, 0],
        end=[layer + 1, *stacked.shape[1:]],
        squeeze_mask=first,
    )


def _bounds(slot, before=(), after=()):
    begin = mb.concat(values=[[*before, 0, 0], slot, [0]], axis=0)
    return {
        "begin": begin,
        "end": mb.concat(values=[[*after, 1, HEADS], mb.add(x=slot, y=1), [SIZE]], axis=0),
    }


def _through_state(state, update, slot, layer):
    old, update = mb.read_state(input=state), mb.cast(x=update, dtype="fp16")
    if old.rank == 4:
        new = mb.slice_update(x=old, update=update, **_bounds(slot))
        return mb.cast(x=mb.coreml_update_state(state=state, value=new), dtype="fp32")
    bounds = _bounds(slot, [layer], [layer + 1])
    new = mb.slice_update(x=old, update=update, squeeze_mask=[True, *[False] * 4], **bounds)
    return mb.cast(x=_layer(mb.coreml_update_state(state=state, value=new), layer), dtype="fp32")


def _write(write, old, update, slot, given, hot):
    is_slot = mb.equal(x=np.arange(old.shape[2], dtype=np.int32).reshape(1, 1, -1, 1), y=slot)
    one_hot = mb.cast(x=is_slot, dtype="fp32") if given is None else given
    one_hot = mb.sub(x=1.0, y=one_hot) if hot == "keep" else one_hot
    match write:
        case "one-hot":
            kept = mb.mul(x=old, y=mb.sub(x=1.0, y=one_hot))
            return mb.add(x=kept, y=mb.mul(x=update, y=one_hot))
        case "added":
            return mb.add(x=mb.mul(x=one_hot, y=update), y=old)
        case "blend":
            return mb.add(x=old, y=mb.mul(x=one_hot, y=mb.sub(x=update, y=old)))
        case "select":
            spread = mb.tile(x=update, reps=[1, 1, old.shape[2], 1])
            return mb.select(cond=mb.cast(x=one_hot, dtype="bool"), a=spread, b=old)
        case "slice":
            return mb.slice_update(x=old, update=update, **_bounds(slot))
        case "scatter":
            return mb.scatter(data=old, indices=slot, updates=update, axis=2, mode="update")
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
        case "append":
            return mb.concat(values=[old, update], axis=2)
        case "shift":
            joined = mb.concat(values=[old, update], axis=2)
            return mb.slice_by_size(x=joined, begin=[0, 0, 1, 0], size=[-1] * 4)


def _attend(q, keys, values, position, given, mask, options):
    scores = mb.mul(x=mb.matmul(x=q, y=keys, transpose_y=True), y=SIZE**-0.5)
    if mask == "additive":
        scores = mb.add(x=scores, y=given)
    elif mask == "visible":
        scores = mb.add(x=scores, y=mb.mul(x=mb.sub(x=1.0, y=given), y=-1e4))
    elif mask == "hidden":
        scores = mb.select(cond=mb.cast(x=given, dtype="bool"), a=-1e4, b=scores)
    elif not options.get("unmasked"):
        seen = mb.less_equal(x=np.arange(keys.shape[2], dtype=np.int32), y=position)
        scores = mb.add(
            x=scores, y=mb.select(cond=seen, a=np.zeros(seen.shape, np.float32), b=-1e4)
        )
    return mb.matmul(x=mb.softmax(x=scores), y=values)
