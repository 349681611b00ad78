# Searches a sentence embedder at 4.5 bits per weight. Half of its weights are the token embedding.
model: sentence-transformers/all-MiniLM-L6-v2
task: embedding
target: {os: ios18, compute: gpu}
calibration: {data: stsb-dev}
quantize: {method: best}
search: {budget: {bits_per_weight: 4.5}, trials: 12}
evaluate: {data: stsb-test}
baselines: [int8, uint8]
