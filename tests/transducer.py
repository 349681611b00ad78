"""A tiny transducer in three packages, the same in NumPy, and recordings for it."""

import numpy as np
import soundfile
from builders import build, mb, normal
from coremltools.converters.mil.mil import get_new_symbol, types
from feature_packages import read_spec, write_spec

HOP, WIDTH = 40, 64
WORDS = ["_", *(f"w{number}" for number in range(1, 40))]
BIAS = np.array([2] + [0] * (len(WORDS) - 1), np.float32)

_SHAPES = {
    "hear": (WIDTH, HOP),
    "mix": (WIDTH, WIDTH),
    "table": (len(WORDS), WIDTH),
    "recur": (WIDTH, WIDTH),
    "predict": (WIDTH, WIDTH),
    "hidden": (WIDTH, WIDTH),
    "head": (len(WORDS), WIDTH),
}
WEIGHTS = {
    name: normal(*shape, seed=seed, scale=1.5 * shape[1] ** -0.5, dtype=np.float32)
    for seed, (name, shape) in enumerate(_SHAPES.items())
}


def _layer(x, name):
    return mb.linear(x=x, weight=mb.const(val=WEIGHTS[name], name=name))


def save_transducer(folder):
    """The encoder takes any length, and the decoder keeps a state."""

    def encoder(audio):
        x = mb.tanh(x=_layer(mb.reshape(x=audio, shape=[1, -1, HOP]), "hear"))
        return mb.identity(x=_layer(x, "mix"), name="frames")

    def decoder(token, memory):
        row = mb.gather(x=mb.const(val=WEIGHTS["table"], name="table"), indices=token)
        before = mb.cast(x=mb.read_state(input=memory), dtype="fp32")
        x = mb.tanh(x=mb.add(x=mb.mul(x=row, y=4.0), y=_layer(before, "recur")))
        mb.coreml_update_state(state=memory, value=mb.cast(x=x, dtype="fp16"))
        return mb.identity(x=_layer(x, "predict"), name="prediction")

    def joint(frame, prediction):
        x = mb.tanh(x=_layer(mb.add(x=frame, y=mb.mul(x=prediction, y=0.5)), "hidden"))
        return mb.add(x=_layer(x, "head"), y=BIAS, name="logits")

    folder.mkdir()
    path = build(folder / "encoder.mlpackage", encoder, [((1, get_new_symbol()), "fp32")])
    spec = read_spec(path)
    spec.description.input[0].type.multiArrayType.shapeRange.sizeRanges[1].upperBound = -1
    write_spec(path, spec)
    memory = mb.StateTensorSpec((1, WIDTH), types.fp16)
    build(folder / "decoder.mlpackage", decoder, [((1,), "int32"), memory])
    build(folder / "joint.mlpackage", joint, [((1, WIDTH), "fp32")] * 2)
    (folder / "tokens.txt").write_text("".join(f"\N{LOWER ONE EIGHTH BLOCK}{w}\n" for w in WORDS))
    return folder


def sound(seed):
    """Its samples are correlated, as in real sound, so that calibration has much to gain."""
    mixed = normal(12 + seed % 5, 6, seed=seed, scale=1) @ normal(6, HOP, seed=999, scale=0.3)
    return mixed.astype(np.float32).ravel() + normal(mixed.size, seed=(seed, 1), scale=0.05)


def heard_by(weights, audio):
    """Greedy decoding, with up to three words a frame."""

    def advanced(memory, token):
        return np.tanh(4 * weights["table"][token] + weights["recur"] @ memory)

    memory, words = advanced(np.zeros(WIDTH), 0), []
    for frame in np.tanh(audio.reshape(-1, HOP) @ weights["hear"].T) @ weights["mix"].T:
        for _ in range(3):
            x = np.tanh(weights["hidden"] @ (frame + weights["predict"] @ memory / 2))
            if not (token := (weights["head"] @ x + BIAS).argmax()):
                break
            words.append(WORDS[token])
            memory = advanced(memory, token)
    return words


def said(seed):
    """What the float model hears, but for a word or two that it gets wrong."""
    return ["other"] * (1 + seed % 2) + heard_by(WEIGHTS, sound(seed))[1:]


def save_speech(manifest, seeds):
    manifest.parent.mkdir(exist_ok=True)
    for seed in seeds:
        soundfile.write(manifest.parent / f"{seed}.wav", sound(seed), 16_000, "FLOAT")
    manifest.write_text("audio,text\n" + "".join(f"{s}.wav,{' '.join(said(s))}\n" for s in seeds))
    return manifest
