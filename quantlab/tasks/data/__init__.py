"""Where data comes from, and the samples that are cut from it."""
