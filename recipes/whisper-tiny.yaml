# Searches Whisper's encoder and decoder under one budget, and scores the word error rate.
# Calibration and evaluation use different speakers.
model: openai/whisper-tiny
target: {os: ios18, compute: gpu}
calibration: {data: librispeech-calibration, samples: 48}
quantize: {method: best}
search: {budget: {bits_per_weight: 5}, trials: 12, samples: 8}
evaluate: {data: librispeech-test, samples: 160}
