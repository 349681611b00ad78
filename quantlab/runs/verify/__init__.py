"""Storing a few calls of a written package, and checking the package by them later."""
