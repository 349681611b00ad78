# Quantizes a vision tower, such as Qwen2.5-VL's, that quantlab.convert_module has converted for one
# image grid.
#
#   quantlab run vision-tower --set model=tower.mlpackage \
#       --set calibration.data=FOLDER --set evaluate.data=OTHER_FOLDER
#
# Each folder holds one .npz file of patches per image.
task: tensors
target: {os: ios18}
quantize: {scheme: int8, method: gptq}
