# Searches a vision encoder at 6 bits per weight. Install scikit-image for the photographs.
model: facebook/dinov2-small
task: image
target: {os: ios18, compute: gpu}
calibration: {data: skimage-calibration}
quantize: {method: gptq}
search: {budget: {bits_per_weight: 6}, schemes: [int4-b32, lut6-g16, int8], trials: 5}
evaluate: {data: skimage-test}
baselines: [int8, uint8]
