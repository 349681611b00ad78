"""Running methods on a model: which weights and statistics each gets, and what is kept."""
