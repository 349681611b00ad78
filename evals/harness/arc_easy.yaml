# lm-eval's task of this name, on a local copy of the ARC-Easy test set (Clark et al. 2018).
# Each row has a `query` that starts with "Question:", its `choices`, and the index `gold`.
version: 1
local: benchmarks/arc_easy.jsonl
task:
  output_type: multiple_choice
  doc_to_text: "{{query}}\nAnswer:"
  doc_to_choice: choices
  doc_to_target: gold
  metric_list:
    - {metric: acc, aggregation: mean, higher_is_better: true}
    - {metric: acc_norm, aggregation: mean, higher_is_better: true}
