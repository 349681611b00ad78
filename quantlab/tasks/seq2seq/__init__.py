"""The text-to-text task."""
