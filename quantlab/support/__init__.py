"""Errors, files, the cache and progress: what every other package uses."""
