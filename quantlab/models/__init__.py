"""Get a package: convert a model, inspect a package or a dump, or rebuild a dump."""
