# Searches an encoder-decoder at 4.5 bits per weight. Each pair's second sentence is the target.
model: google/flan-t5-small
prompt: 'Paraphrase: '
target: {os: ios18, compute: gpu}
calibration: {data: stsb-dev, samples: 8}
quantize: {method: gptq}
search: {budget: {bits_per_weight: 4.5}, schemes: [int4, int4-b32, int8], trials: 3, samples: 2}
evaluate: {data: stsb-test, samples: 100}
