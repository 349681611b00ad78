# Searches the three models that WhisperKit loads under one budget, and scores the word error rate.
# WhisperKit prefers the Neural Engine. Calibration and evaluation use different speakers.
# The samples and trials are few, for a slow machine. Raise `calibration.samples` first.
model: openai/whisper-tiny
convert: {layout: whisperkit}
target: {os: ios18, compute: ane}
calibration: {data: librispeech-calibration, samples: 16}
quantize: {method: best}
search: {budget: {bits_per_weight: 6}, trials: 3, samples: 6}
evaluate: {data: librispeech-test, samples: 48}
