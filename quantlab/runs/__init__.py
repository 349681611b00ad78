"""Run a recipe, and write, report and verify its results."""
