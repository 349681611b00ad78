# Calibrates and quantizes all the functions of an audio codebook decoder in one run.
# A matmul weight of rank 3 gets scales along its output channels, like any other weight.
#
#   quantlab run depth-decoder --set model=depth.mlpackage \
#       --set calibration.data=FOLDER --set evaluate.data=OTHER_FOLDER
#
# Each folder holds one .npz file per sample, with an array for each input of each function.
task: tensors
target: {os: ios18, compute: gpu}
quantize: {scheme: int4-b32, method: gptq}
