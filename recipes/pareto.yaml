# Finds the Pareto front of size and quality in one study.
# To write another point of pareto.csv, add --set search.point=N.
model: HuggingFaceTB/SmolLM2-135M
target: {os: ios18, compute: gpu}
calibration: {data: wikitext2-valid, samples: 64}
quantize: {method: [fisher, tied, gptq]}
search: {pareto: {bits_per_weight: [3.5, 7]}, trials: 24}
evaluate: {data: wikitext2-test, samples: 16}
