"""From the pieces of some rows to the fields of a batch."""
