"""The pipeline task: the user's own function calls the packages, and scores each sample."""
