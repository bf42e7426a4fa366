"""Which window comes when. Integer arithmetic only, and no I/O."""
