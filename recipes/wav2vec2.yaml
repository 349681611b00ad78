# Searches a CTC speech model at 5 bits per weight, and scores its word error rate.
# Calibration and evaluation use different speakers.
model: facebook/wav2vec2-base-960h
task: speech
target: {os: ios18, compute: gpu}
calibration: {data: librispeech-calibration, samples: 24}
quantize: {method: best}
search: {budget: {bits_per_weight: 5}, trials: 10, samples: 6}
evaluate: {data: librispeech-test, samples: 64}
