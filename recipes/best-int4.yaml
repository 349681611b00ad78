# Quantizes every weight to 4 bits with a scale per 32 inputs, which suits the GPU.
model: HuggingFaceTB/SmolLM2-135M
target: {os: ios18, compute: gpu}
calibration: {data: wikitext2-valid, samples: 64}
quantize: {scheme: int4-b32, method: best}
evaluate: {data: wikitext2-test, samples: 16}
