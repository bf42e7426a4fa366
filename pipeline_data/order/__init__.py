"""Which row of which source comes when. Integer arithmetic only, and no I/O."""
