"""The names of the files in a run's folder."""

RECIPE = "recipe.yaml"
RESULTS = "results.csv"
SAMPLES = "samples.csv"
GENERATIONS = "generations.csv"
STEPS = "steps.csv"
LAYERS = "layers.csv"
ACTIVATIONS = "activations.csv"
REPAIRS = "repairs.csv"
TRIALS = "trials.csv"
FINALS = "finals.csv"
PARETO = "pareto.csv"
SENSITIVITY = "sensitivity.csv"
STUDY = "study.db"
CASES = "cases.zip"
REPORT = "report.html"

RECORD = ".run.json"
"""Marks a run's folder and lists its outputs. `recipe.yaml` cannot, because users copy it."""

ABOUT_THE_PACKAGE = (
    *(RESULTS, REPORT, CASES, SAMPLES, GENERATIONS),
    *(LAYERS, ACTIVATIONS, STEPS, REPAIRS),
)
"""These describe the package, so they are removed when it is replaced."""

ABOUT_THE_SEARCH = (PARETO, TRIALS, FINALS, SENSITIVITY, STUDY)

OF_A_RUN = (RECIPE, *ABOUT_THE_PACKAGE, *ABOUT_THE_SEARCH)

TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "vocab.txt", "tokenizer.model", "spiece.model"),
    *("sentencepiece.bpe.model", "chat_template.jinja", "chat_template.json"),
    *("config.json", "generation_config.json", "preprocessor_config.json"),
    *("processor_config.json", "normalizer.json"),
    *("sentence_bert_config.json", "config_sentence_transformers.json"),
)
"""A tokenizer's files, and the settings that are read with them. A model has some of these."""
