# The mix of palettes that Apple publishes for this model, for comparison with smollm2-1.7b.
# It takes 4.90 bits per weight with everything counted, and uses no calibration data.
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
memory: 8GB
convert: {length: 256}
target: {os: ios18, compute: ane}
quantize:
  scheme: lut4-g8
  rules:
    - {name: "*layers_[01]_*", scheme: lut8-g8}
    - {name: "*layers_2[23]_*", scheme: lut8-g8}
    - {role: embedding, scheme: int8}
