# The 872 sentences of the Stanford Sentiment Treebank's validation set, each with its sentiment.
version: 1
holds: labelled
local: sst2/dev.tsv
hub: {data: stanfordnlp/sst2, split: validation}
