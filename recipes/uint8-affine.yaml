# Rounds to uint8 with a scale and a zero point per output channel, stored by
# constexpr_affine_dequantize. For a constant zero point that layers of equal size share, add
# --set quantize.scheme=uint8-sym.
model: HuggingFaceTB/SmolLM2-135M
target: {os: ios17}
quantize: {scheme: uint8}
evaluate: {data: wikitext2-test, samples: 16}
