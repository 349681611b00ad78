"""Core ML programs: reading, decoding, rewriting and validating them, without torch."""
