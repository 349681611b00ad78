"""What the files in a run's folder are called."""

RECIPE = "recipe.yaml"
RESULTS = "results.csv"
SAMPLES = "samples.csv"
STEPS = "steps.csv"
LAYERS = "layers.csv"
TRIALS = "trials.csv"
PARETO = "pareto.csv"
SENSITIVITY = "sensitivity.csv"
STUDY = "study.db"
CASES = "cases.zip"
REPORT = "report.html"

RECORD = ".run.json"
"""Marks a folder as a run's, and says what it made. Users copy and edit `recipe.yaml`."""

ABOUT_THE_PACKAGE = (RESULTS, REPORT, CASES, SAMPLES, LAYERS, STEPS)
"""These must never stand beside a package that they do not describe."""

ABOUT_THE_SEARCH = (PARETO, TRIALS, SENSITIVITY, STUDY, f"{STUDY}-journal")
