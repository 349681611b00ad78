"""Run methods on a model: cached candidates, and chains of validated steps."""
