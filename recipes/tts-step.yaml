# One step of a speech decoder, before iOS 18: 8 bits with one scale per output channel, stored by
# constexpr_affine_dequantize on axis 0. Layers of equal size share one constant zero point.
# The dump that this follows has lost its types, so its codes may be unsigned; for those, add
# --set quantize.scheme=uint8-sym.
#
#   quantlab run tts-step --set model=step.mlpackage
#
# It needs no data. To score it too, add --set evaluate.data=FOLDER, of one .npz file per sample.
target: {os: ios17}
quantize: {scheme: int8}
