# Searches a sentiment classifier at 4.5 bits per weight.
model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
target: {os: ios18, compute: gpu}
calibration: {data: sst2-train, samples: 12}
quantize: {method: gptq}
search: {budget: {bits_per_weight: 4.5}, schemes: [int4, int4-b32, int8], trials: 3, samples: 3}
evaluate: {data: sst2-dev}
