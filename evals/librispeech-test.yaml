# LibriSpeech dev-clean (Panayotov et al. 2015, from LibriVox; CC BY 4.0): the 32 speakers
# that are not in librispeech-calibration. This is not LibriSpeech's own test-clean split.
version: 1
holds: audio
local: librispeech/dev-clean
hub: {data: openslr/librispeech_asr, config: clean, split: validation, streaming: true}
without_speakers: [84, 777, 1988, 2277, 3000, 3752, 5895, 6345]
