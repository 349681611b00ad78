# Calibrates a small language model, searches for a mix of bit widths, and scores the package.
# The text comes with Python, so only the model is downloaded.
model: HuggingFaceTB/SmolLM2-135M
target: {os: ios18, compute: gpu}
calibration: {data: pydoc-calibration, samples: 16}
quantize: {method: gptq}
search:
  budget: {bits_per_weight: 5.1}    # just enough for int4-b16 on every weight
  schemes: [int4-b64, int4-b32, int4-b16, int8]
  trials: 10
  samples: 4
evaluate: {data: pydoc-test, samples: 8}
