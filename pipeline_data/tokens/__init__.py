"""What users name: recipes, streams and their state, `ReadOnceDataset` and `TokenWriter`."""
