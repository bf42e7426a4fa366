"""Trains a small pipeline-parallel model on real text."""
