"""Which files and masks a source has, its documents, and its splits."""
