# int8 weights and activations for a text classifier. A sample is a group of 16 sentences.
model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
target: {os: ios18}
calibration: {data: sst2-train, samples: 8}
quantize: {scheme: int8, activations: int8}
evaluate: {data: sst2-dev}
baselines: [{scheme: int8, activations: int8}]
