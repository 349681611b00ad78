"""The names of the files in a run's folder."""

RECIPE = "recipe.yaml"
RESULTS = "results.csv"
SAMPLES = "samples.csv"
STEPS = "steps.csv"
LAYERS = "layers.csv"
REPAIRS = "repairs.csv"
TRIALS = "trials.csv"
PARETO = "pareto.csv"
SENSITIVITY = "sensitivity.csv"
STUDY = "study.db"
CASES = "cases.zip"
REPORT = "report.html"

RECORD = ".run.json"
"""Marks a run's folder and lists its outputs. `recipe.yaml` cannot, because users copy it."""

ABOUT_THE_PACKAGE = (RESULTS, REPORT, CASES, SAMPLES, LAYERS, STEPS, REPAIRS)
"""These describe the package, so they are removed when it is replaced."""

ABOUT_THE_SEARCH = (PARETO, TRIALS, SENSITIVITY, STUDY)
