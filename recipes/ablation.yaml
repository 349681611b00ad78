# Adds the methods one at a time, to show the effect of each. Set `model` to try another model.
model: HuggingFaceTB/SmolLM2-135M
target: {os: ios18, compute: gpu}
calibration: {data: wikitext2-valid, samples: 32}
quantize: {scheme: int4-b32, method: [awq, fisher, tied, upstream, gptq, distill]}
evaluate: {data: wikitext2-test, samples: 16}
baselines:
  - {method: [awq, fisher, tied, upstream, gptq]}
  - {method: [fisher, tied, upstream, gptq]}
  - {method: [fisher, tied, gptq]}
  - {method: [fisher, gptq]}
  - {method: gptq}
  - {method: rtn}
