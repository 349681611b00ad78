# A vision tower such as Qwen2.5-VL's, converted by quantlab.convert_module for one image grid.
#   quantlab run vision-tower --set model=tower.mlpackage \
#       --set calibration.data=FOLDER --set evaluate.data=FOLDER
# Each folder holds a .npz file of patches per image.
task: tensors
target: {os: ios18}
quantize: {scheme: int8, method: gptq}
