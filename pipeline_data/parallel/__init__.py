"""Loaders that share the reading among the ranks of a pipeline."""
