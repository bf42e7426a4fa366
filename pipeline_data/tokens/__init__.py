"""Recipes and streams: the path of a step, from its draws to the fields of its batch."""
