# Upgrades a language model to iOS 18, calibrates it, and searches for a mix of 4 and 8 bits. The
# model takes one token per call and has a key-value cache. A tied embedding is stored once.
#
#   quantlab run llm-step --set model=step.mlpackage --set tokenizer=HUB_ID_OR_FOLDER
#
# The text comes with Python. To use your own, set calibration.data and evaluate.data.
# Lower both values of `context` if the model's cache has fewer than 256 slots.
task: causal-lm
target: {os: ios18, compute: gpu}
calibration: {data: pydoc-calibration, samples: 8, context: 256}
quantize: {method: gptq}
search:
  budget: {bits_per_weight: 5.5}
  schemes: [int4-b32, int8]
  trials: 6
  samples: 2
evaluate: {data: pydoc-test, samples: 4, context: 256}
