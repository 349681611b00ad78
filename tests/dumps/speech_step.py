"""A small decoder step with the structure of the speech decoder's dump, and samples for it."""

import itertools

import numpy as np
from builders import build, normal
from coremltools.converters.mil import Builder as mb

WIDTH, HEADS, CROSS, CODES, SLOTS, FRAMES = 96, 4, 32, 120, 24, 10
HEAD = WIDTH // HEADS

_CACHE, _MEMORY = (1, SLOTS, HEADS, HEAD), (1, FRAMES, 1, CROSS)
INPUTS = {
    "audio": ((1, 1, WIDTH), "fp16"),
    "position": ((1,), "int32"),
    "mask": ((1, FRAMES), "fp16"),
    **dict.fromkeys(("k0", "v0"), (_CACHE, "fp16")),
    **dict.fromkeys(("xk0", "xv0"), (_MEMORY, "fp16")),
    **dict.fromkeys(("k1", "v1"), (_CACHE, "fp16")),
    **dict.fromkeys(("xk1", "xv1"), (_MEMORY, "fp16")),
}


def build_step(path):
    """Two layers: cached self-attention, cross-attention and two 1x1 convolutions."""
    seeds = itertools.count()

    def weight(name, *shape):
        return mb.const(val=normal(*shape, seed=next(seeds), scale=shape[1] ** -0.5), name=name)

    def linear(x, name, outputs):
        bias = np.zeros(outputs, np.float16)
        return mb.linear(x=x, weight=weight(name, outputs, x.shape[-1]), bias=bias)

    def norm(x):
        gain = 1 + normal(WIDTH, seed=next(seeds))
        return mb.layer_norm(x=x, axes=[-1], gamma=gain, epsilon=np.float16(1e-5))

    def layer(x, name, write, seen, mask, k, v, xk, xv):
        qkv = mb.reshape(x=linear(norm(x), f"{name}_qkv", 3 * WIDTH), shape=[1, 3, HEADS, HEAD])
        q, new_k, new_v = mb.split(x=qkv, num_splits=3, axis=1)
        keep = mb.sub(x=np.float16(1), y=write)
        k = mb.add(x=mb.mul(x=k, y=keep), y=mb.mul(x=new_k, y=write), name=f"{name}_k")
        v = mb.add(x=mb.mul(x=v, y=keep), y=mb.mul(x=new_v, y=write), name=f"{name}_v")
        x = mb.add(x=x, y=linear(_attend(q, k, v, seen), f"{name}_self_out", WIDTH))
        q = mb.reshape(x=linear(norm(x), f"{name}_cross_q", CROSS), shape=[1, 1, 1, CROSS])
        x = mb.add(x=x, y=linear(_attend(q, xk, xv, mask), f"{name}_cross_out", WIDTH))
        y = mb.transpose(x=norm(x), perm=[0, 2, 1])
        y = mb.gelu(x=mb.conv(x=y, weight=weight(f"{name}_up", 4 * WIDTH, WIDTH, 1)))
        y = mb.conv(x=y, weight=weight(f"{name}_down", WIDTH, 4 * WIDTH, 1))
        return mb.add(x=x, y=mb.transpose(x=y, perm=[0, 2, 1])), k, v

    def body(audio, position, mask, k0, v0, xk0, xv0, k1, v1, xk1, xv1):
        x = mb.add(x=audio, y=mb.gather(x=weight("positions", SLOTS, WIDTH), indices=position))
        slots, at = np.arange(SLOTS, dtype=np.float16), mb.cast(x=position, dtype="fp16")
        seen = mb.cast(x=mb.less_equal(x=slots, y=at), dtype="fp16")
        write = mb.cast(x=mb.equal(x=slots, y=at), dtype="fp16")
        write = mb.reshape(x=write, shape=[1, SLOTS, 1, 1])
        x, *first = layer(x, "first", write, seen, mask, k0, v0, xk0, xv0)
        x, *second = layer(x, "second", write, seen, mask, k1, v1, xk1, xv1)
        return mb.identity(x=linear(norm(x), "head", CODES), name="logits"), *first, *second

    return build(path, body, INPUTS.values(), os=17)


def _attend(q, k, v, allowed):
    q, k, v = (mb.transpose(x=each, perm=[0, 2, 1, 3]) for each in (q, k, v))
    scores = mb.mul(x=mb.matmul(x=q, y=k, transpose_y=True), y=np.float16(q.shape[-1] ** -0.5))
    hidden = mb.equal(x=mb.reshape(x=allowed, shape=[1, 1, 1, -1]), y=np.float16(0))
    weights = mb.softmax(x=mb.select(cond=hidden, a=np.float16(-np.inf), b=scores))
    return mb.reshape(x=mb.matmul(x=weights, y=v), shape=[1, 1, -1])


def sample(seed):
    inputs = {
        name: normal(*shape, seed=(seed, index), scale=1)
        for index, (name, (shape, _)) in enumerate(INPUTS.items())
    }
    return inputs | {"position": np.array([5 + seed]), "mask": np.arange(FRAMES)[None] < 7}
