"""`TransposedLoader`: the micro-batches of any iterable."""
