"""A run's CSV tables, terminal summary and HTML report."""
