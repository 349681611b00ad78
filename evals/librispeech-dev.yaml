# LibriSpeech dev-clean (Panayotov et al. 2015, from LibriVox; CC BY 4.0): all 40 speakers.
version: 1
holds: audio
local: librispeech/dev-clean
hub: {data: openslr/librispeech_asr, config: clean, split: validation, streaming: true}
