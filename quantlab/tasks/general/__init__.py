"""The general task."""
