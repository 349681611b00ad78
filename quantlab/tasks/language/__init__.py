"""The causal-lm task."""
