"""Order and files together: recipes, streams and batches."""
