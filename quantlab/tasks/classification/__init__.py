"""The text-classification task."""
