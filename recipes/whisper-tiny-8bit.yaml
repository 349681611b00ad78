# Scores Whisper in float, int8 and uint8.
# It needs no calibration, so all the utterances are used for evaluation.
model: openai/whisper-tiny
quantize: {scheme: int8}
evaluate: {data: librispeech-dev}
baselines: [uint8]
