# A vision encoder at 6 bits per weight. The photographs come with scikit-image.
model: facebook/dinov2-small
task: image
target: {os: ios18, compute: gpu}
calibration: {data: skimage-calibration}
quantize: {method: gptq}
search: {budget: {bits_per_weight: 6}, trials: 20}
evaluate: {data: skimage-test}
baselines: [int8, uint8]
