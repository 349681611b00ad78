# Searches the schemes that suit the GPU at 5.35 bits per weight, the size of llama.cpp's IQ4_NL.
model: HuggingFaceTB/SmolLM2-135M
target: {os: ios18, compute: gpu}
calibration: {data: wikitext2-valid, samples: 64}
quantize: {method: best}
search: {budget: {bits_per_weight: 5.35}, trials: 20}
evaluate: {data: wikitext2-test, samples: 16}
