# Uses a 4-bit lookup table per 16 rows, which suits the Neural Engine. The embedding is int8.
model: HuggingFaceTB/SmolLM2-135M
target: {os: ios18, compute: ane}
calibration: {data: wikitext2-valid, samples: 64}
quantize:
  scheme: lut4-g16
  method: best
  rules: [{role: embedding, scheme: int8}]
evaluate: {data: wikitext2-test, samples: 16}
