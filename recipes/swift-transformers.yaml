# From a hub id to a searched package that swift-transformers loads, with its tokenizer beside it.
# It is scored on prose, and on LAMBADA and ARC-Easy, which need the extra `harness`.
# The samples and trials are few, for a slow machine. Raise `calibration.samples` first.
model: HuggingFaceTB/SmolLM2-135M-Instruct
convert: {layout: swift-transformers, length: 2048}
target: {os: ios18, compute: gpu}
calibration: {data: wikitext2-valid, samples: 24, context: 512}
quantize: {method: [awq, fisher, tied, upstream, gptq]}
search: {budget: {bits_per_weight: 5.35}, trials: 2}
evaluate:
  data: wikitext2-test
  samples: 6
  context: 512
  harness: {tasks: [lambada_openai, arc_easy], samples: 150}
