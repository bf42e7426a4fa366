"""Trains random recipes on random layouts under random faults, and checks every batch."""
