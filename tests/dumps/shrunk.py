"""The dumps with smaller sizes written into their text. Ops, names and shared blobs stay."""

import re

SLOTS = 32
VOCABULARY = 300

# Offsets are skipped, a ramp is cut short, and any other whole number may be a size.
_NUMBERS = re.compile(
    r"offset = [^(]*\(\d+\)"
    r"|(?P<ramp>(?:\[0\], |0, )(?:\[?\d+\]?, ){1000,}\[?\d+)"
    r"|(?<=[\[( ])(?P<size>\d+)(?=[,\])])"
)


def resized(text, sizes):
    def replace(match):
        if match["size"]:
            return str(sizes.get(int(match["size"]), match["size"]))
        if match["ramp"]:
            return ", ".join(match["ramp"].split(", ")[:SLOTS]).removesuffix("]")
        return match[0]

    return _NUMBERS.sub(replace, text)


def embedder(shared, folder):
    """All 24 layers, at an eighth of the width and for 80 tokens."""
    sizes = {262144: VOCABULARY, 3072: 384, 1152: 144, 768: 96, 512: 80, 256: 32, 128: 16}
    return _write(folder / "embedder.mil", resized(_read(shared, "embedder"), sizes))


def llm_step(shared, folder):
    """The first two layers, at an eighth of the width."""
    lines = _read(shared, "llm_step").splitlines()
    start, stop = (
        next(i + 1 for i, line in enumerate(lines) if f" {name} = " in line)
        for name in ("x_81_cast_fp16", "x_1121_cast_fp16")
    )
    text = "\n".join(lines[:start] + lines[stop:])
    text = re.sub(r"\bx_1121_cast_fp16\b", "x_81_cast_fp16", text)
    text = re.sub(r"(values = \(([kv])_full_1_\w+, \2_full_3_\w+),[^)]*", r"\1", text)
    sizes = {217232: VOCABULARY, 2048: SLOTS, 1536: 192, 512: 64, 128: 16, 64: 8, 28: 2}
    return _write(folder / "llm_step.mil", resized(text, sizes))


def depth_decoder(shared, folder):
    sizes = {12288: 768, 2816: 128, 2048: 64, 2017: 37, 1024: 64, 256: 16, 32: 8, 16: 4, 8: 2}
    return _write(folder / "depth_decoder.mil", resized(_read(shared, "depth_decoder"), sizes))


def _read(shared, name):
    return (shared / "dumps" / f"{name}.mil").read_text()


def _write(path, text):
    path.write_text(text)
    return path
