"""Index samplers for map-style datasets."""
