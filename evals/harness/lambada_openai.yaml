# lm-eval's task of this name, on a local copy of LAMBADA as OpenAI prepared it (Paperno et al. 2016).
# Each row has `context` and `continuation`: a passage, cut at its last space.
version: 1
local: benchmarks/lambada_openai.jsonl
task:
  output_type: loglikelihood
  doc_to_text: "{{context}}"
  doc_to_target: "{{' ' + continuation}}"
  metric_list:
    - {metric: perplexity, aggregation: perplexity, higher_is_better: false}
    - {metric: acc, aggregation: mean, higher_is_better: true}
