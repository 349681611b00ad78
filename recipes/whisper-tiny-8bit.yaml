# Whisper in float, int8 and uint8, with no calibration, so every utterance can be scored.
model: openai/whisper-tiny
quantize: {scheme: int8}
evaluate: {data: librispeech-dev}
baselines: [uint8]
