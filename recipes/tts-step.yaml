# Rounds one step of a speech decoder to int8 for iOS 17, with one scale per output channel, stored
# by constexpr_affine_dequantize on axis 0. Layers of equal size share one constant zero point.
# For unsigned codes, add --set quantize.scheme=uint8-sym.
#
#   quantlab run tts-step --set model=step.mlpackage
#
# It needs no data. To score the package, add --set evaluate.data=FOLDER, where the folder holds
# one .npz file per sample.
target: {os: ios17}
quantize: {scheme: int8}
