# Rounds to symmetric int8 with a scale per output channel, stored by
# constexpr_blockwise_shift_scale.
model: HuggingFaceTB/SmolLM2-135M
target: {os: ios18}
quantize: {scheme: int8}
evaluate: {data: wikitext2-test, samples: 16}
