# A CTC speech model at 5 bits per weight, calibrated on other speakers than it is scored on.
model: facebook/wav2vec2-base-960h
task: speech
target: {os: ios18, compute: gpu}
calibration: {data: librispeech-calibration, samples: 12}
quantize: {method: gptq}
search: {budget: {bits_per_weight: 5}, schemes: [int4-b64, int8], trials: 2, samples: 4}
evaluate: {data: librispeech-test, samples: 24}
