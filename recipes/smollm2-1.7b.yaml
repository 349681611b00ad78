# Searches a model of 1.7 billion weights for the Neural Engine, within a laptop's memory.
# The windows are few and short, the trials few, and `distill` is left out, so that one core can
# finish in under two hours. With a faster machine, raise `samples` first.
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
memory: 8GB
convert: {length: 256}
target: {os: ios18, compute: ane}
calibration:
  mix:
    - {data: wikitext2-valid, share: 3}
    - {data: python-calibration}
  samples: 24
quantize: {method: [awq, fisher, tied, upstream, gptq]}
search:
  budget: {bits_per_weight: 4.9}
  schemes: [lut4-g8, lut6-g16, int8]
  probes: false
  trials: 2
  samples: 6
evaluate: {data: wikitext2-test, samples: 4, examples: 0}
