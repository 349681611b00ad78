"""Choosing a scheme for each site under a budget."""
