# budget-gpu without palettes: only the affine schemes, which Apple advises for speed on the GPU.
model: HuggingFaceTB/SmolLM2-135M
target: {os: ios18, compute: gpu}
calibration: {data: wikitext2-valid, samples: 64}
quantize: {method: best}
search:
  budget: {bits_per_weight: 5.35}
  schemes: [int4-b64, int4-b32, uint4-b32, int8, fp16]
  trials: 20
evaluate: {data: wikitext2-test, samples: 16}
