# Each method's effect, as they are added one at a time. Set `model` to try another.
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
