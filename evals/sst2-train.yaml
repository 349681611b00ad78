# SST-2's training set, to calibrate on. A local copy may be a sample of it.
version: 1
holds: labelled
local: sst2/train-sample.tsv
hub: {data: stanfordnlp/sst2, split: train}
