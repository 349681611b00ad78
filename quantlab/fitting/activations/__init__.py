"""Quantizing activations: where the pairs go, their ranges, and smoothing outlier channels."""
