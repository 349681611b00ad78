"""Run folders written by hand, so that a test knows every figure that a report should show."""

from html.parser import HTMLParser

from quantlab.runs.reports.tables import write_csv

PROTOCOL = {
    "task": "causal-lm",
    "data": "test.txt",
    "data_hash": "123e45",
    "samples": 4,
    "unit": "token",
    "context": 32,
    "stride": 32,
    "precision": "fp32",
    "backend": "quantlab-torch-cpu",
    "model": "tiny",
    "coremltools_version": "9.0",
    "format_version": 1,
}


def interval(name, value, low, high):
    return {name: value, f"{name}_low": low, f"{name}_high": high}


def result(variant, bits, kl, **more):
    sizes = {"variant": variant, "weight_bytes": int(bits * 5e6), "bits_per_weight": bits}
    scores = (
        interval("perplexity", 20 * (1 + kl), 18.0, 26.0)
        | interval("perplexity_ratio", 1 + kl, 1 + kl / 2, 1 + 2 * kl)
        | interval("kl", kl, 0.9 * kl, 1.1 * kl)
    )
    return sizes | scores | PROTOCOL | {"schemes": "int4", "method": "gptq"} | more


def language_tables(name="embed", over_allocation=(0.0, 0.0, 0.0), **more):
    """A search with a front. `name` is that of a site and of a sample."""
    excess = interval("kl_over_winner", *over_allocation)
    return {
        "results": [
            result("float", 16.0, 0.0, **more),
            result("quantized", 4.0, 0.05, **more),
            result("winner", 4.0, 0.06, **more),
            result("allocation", 4.0, 0.06 + over_allocation[0], **excess, **more),
            result("uniform", 4.5, 0.2, **interval("kl_over_winner", 0.14, 0.1, 0.18), **more),
        ],
        "layers": [
            {"name": site, "role": "mlp", "scheme": scheme, "bytes": 1000 * bits}
            | {"bits_per_weight": bits, "weight_sqnr_db": sqnr}
            for site, scheme, bits, sqnr in [("up", "int4", 4, 20.0), (name, "int8", 8, 40.0)]
        ],
        "sensitivity": [
            {"name": site, "scheme": scheme, "loss": loss / ease}
            for site, loss in [("up", 0.001), (name, 0.3)]
            for scheme, ease in [("int4", 1), ("int8", 200)]
        ],
        "samples": [
            {"variant": "quantized", "sample": sample, "nll": nll, "float_nll": 3.0, "kl": kl}
            for sample, nll, kl in [
                ("w0", 3.1, 0.02),
                (name, 3.5, 0.12),
                ("w2", 2.9, 0.01),
                ("w3", 3.2, 0.05),
            ]
        ],
        "steps": [
            {"variant": "quantized", "step": "gptq", "kl": 0.04, "kept": True},
            {"variant": "quantized", "step": "distill", "kl": 0.07, "kept": False},
        ],
        "trials": [
            {"number": number, "state": state, "origin": origin, "kl": kl, "bits_per_weight": bits}
            for number, (state, origin, kl, bits) in enumerate(
                [
                    ("COMPLETE", "allocation", 0.08, 4.0),
                    ("COMPLETE", "uniform fp16", 0.0, 16.0),
                    ("PRUNED", "sampled", None, 4.0),
                    ("COMPLETE", "sampled", 0.07, 4.0),
                ]
            )
        ],
        "pareto": [
            {"point": 3, "bits_per_weight": 4.0, "kl": 0.07, "written": True},
            {"point": 1, "bits_per_weight": 16.0, "kl": 0.0, "written": False},
        ],
    }


def speech_tables(name="b.flac", heard="the the the cat"):
    common = PROTOCOL | {"task": "speech", "weight_bytes": 10**6, "bits_per_weight": 5.0}
    utterances = [("a.flac", "good day", "good day", 0), (name, "the cat", heard, 2)]
    return {
        "results": [
            {"variant": "float", "wer": 8.0} | common,
            {"variant": "quantized", "wer": 8.25} | interval("wer_change", 0.25, -0.5, 1) | common,
        ],
        "samples": [
            {"variant": variant, "sample": sample, "reference": said}
            | {"transcript": said if variant == "float" else text}
            | {"extra_errors": 0 if variant == "float" else extra}
            for sample, said, text, extra in utterances
            for variant in ("float", "quantized")
        ],
    }


def write_run(folder, tables):
    for name, rows in tables.items():
        write_csv(folder / f"{name}.csv", rows)
    return folder


def sections(path):
    """The text of each section of a page by its id, with single spaces."""
    texts = {}

    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            if tag == "section":
                texts[dict(attributes)["id"]] = []

        def handle_data(self, data):
            if texts:
                texts[list(texts)[-1]] += data.split()

    Reader().feed(path.read_text(encoding="utf-8"))
    return {name: " ".join(words).replace("\N{MINUS SIGN}", "-") for name, words in texts.items()}
