# Searches a cross-encoder at 4.5 bits per weight. Half of its weights are the token embedding.
model: cross-encoder/ms-marco-MiniLM-L6-v2
target: {os: ios18, compute: gpu}
calibration: {data: stsb-dev, samples: 8}
quantize: {method: gptq}
search: {budget: {bits_per_weight: 4.5}, schemes: [int4, int4-b32, int8], trials: 3, samples: 3}
evaluate: {data: stsb-test, samples: 300}
