# int8 weights and activations for an image classifier. Install scikit-image for the photographs.
model: microsoft/resnet-50
task: image
target: {os: ios17}
calibration: {data: skimage-calibration}
quantize: {scheme: int8, activations: int8, method: gptq}
evaluate: {data: skimage-test}
baselines: [{method: rtn}, int8, {scheme: int8, activations: int8}]
