# LibriSpeech dev-clean (Panayotov et al. 2015, from LibriVox; CC BY 4.0): 8 speakers,
# every fifth by speaker number. librispeech-test has the others.
version: 1
holds: audio
local: librispeech/dev-clean
hub: {data: openslr/librispeech_asr, config: clean, split: validation, streaming: true}
speakers: [84, 777, 1988, 2277, 3000, 3752, 5895, 6345]
