# Rounds a sentence embedder to symmetric int8 for iOS 18, with one scale per output channel and no
# offset, stored by constexpr_blockwise_shift_scale. Rotary tables stay in float. To reproduce a
# model that quantizes them too, add --set "quantize.rules=[{role: table, scheme: int8}]".
#
#   quantlab run embedder --set model=embedder.mlpackage
#
# It needs no data. To score the package, add --set evaluate.data=FOLDER, where the folder holds
# one .npz file per sample.
target: {os: ios18}
quantize: {scheme: int8}
