"""Find a package's weights, plan a scheme for each, and write the result. Imports no torch."""
