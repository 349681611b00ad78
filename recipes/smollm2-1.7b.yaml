# Searches a model of 1.7 billion weights for the Neural Engine, within a laptop's memory.
# The windows are few and short, and the trials few, so that two cores can finish in hours.
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
memory: 8GB
convert: {length: 256}
target: {os: ios18, compute: ane}
calibration:
  mix:
    - {data: wikitext2-valid, share: 3}
    - {data: python-calibration}
  samples: 24
quantize: {method: best}
search:
  budget: {bits_per_weight: 4.9}
  schemes: [lut4-g8, lut6-g16]
  probes: false
  trials: 4
  samples: 4
evaluate: {data: wikitext2-test, samples: 4}
