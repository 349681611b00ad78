# A language model that takes one token a call and carries its own cache. It is raised to iOS 18,
# calibrated, and searched for the best mix of 4 and 8 bits. A tied embedding is stored once.
#
#   quantlab run llm-step --set model=step.mlpackage --set tokenizer=HUB_ID_OR_FOLDER
#
# The text comes with Python. For your own, set calibration.data and evaluate.data.
# Lower both contexts for a model whose cache has fewer slots.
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
