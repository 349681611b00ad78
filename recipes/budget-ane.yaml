# Searches the schemes that suit the Neural Engine, at about the size that best-lut4 gives.
model: HuggingFaceTB/SmolLM2-135M
target: {os: ios18, compute: ane}
calibration: {data: wikitext2-valid, samples: 64}
quantize: {method: best}
search: {budget: {bits_per_weight: 4.93}, trials: 20}
evaluate: {data: wikitext2-test, samples: 16}
