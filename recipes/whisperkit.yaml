# Searches the three models that WhisperKit loads under one budget, and scores the word error rate.
# WhisperKit prefers the Neural Engine. Calibration and evaluation use different speakers.
model: openai/whisper-tiny
convert: {layout: whisperkit}
target: {os: ios18, compute: ane}
calibration: {data: librispeech-calibration, samples: 48}
quantize: {method: best}
search: {budget: {bits_per_weight: 6}, trials: 12, samples: 8}
evaluate: {data: librispeech-test, samples: 160}
