# A sentence embedder for iOS 18: symmetric int8 with one scale per output channel and no offset,
# stored by constexpr_blockwise_shift_scale. This is the scheme done properly, not exactly: the
# dump that it follows also has its four rotary tables in int8, by accident, and here they stay
# float. To copy the accident, add --set "quantize.rules=[{role: table, scheme: int8}]".
#
#   quantlab run embedder --set model=embedder.mlpackage
#
# It needs no data. To score it too, add --set evaluate.data=FOLDER, of one .npz file per sample.
target: {os: ios18}
quantize: {scheme: int8}
