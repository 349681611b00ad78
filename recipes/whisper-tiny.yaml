# Search Whisper's encoder and decoder under one budget, and score the word error rate.
# Calibration and scoring use different speakers.
model: openai/whisper-tiny
target: {os: ios18, compute: gpu}
calibration: {data: librispeech-calibration, samples: 48}
quantize: {method: [awq, fisher, tied, upstream, gptq]}
search:
  budget: {bits_per_weight: 5}
  schemes: [int4-b64, int4-b32, lut6-g16, int8]
  trials: 3
  samples: 8
evaluate: {data: librispeech-test, samples: 160}
