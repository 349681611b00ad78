# A CTC speech model in float, int8 and uint8, with no calibration, so every utterance can be scored.
model: facebook/wav2vec2-base-960h
quantize: {scheme: int8}
evaluate: {data: librispeech-dev}
baselines: [uint8]
