"""Run a decoder over a sequence of tokens, with or without a cache."""
