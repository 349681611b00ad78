# Scores a CTC speech model in float, int8 and uint8.
# It needs no calibration, so all the utterances are used for evaluation.
model: facebook/wav2vec2-base-960h
quantize: {scheme: int8}
evaluate: {data: librispeech-dev}
baselines: [uint8]
