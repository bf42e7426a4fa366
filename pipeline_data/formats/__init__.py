"""Which files hold tokens, and where in them. All bytes come from a store. See docs/formats.md."""
