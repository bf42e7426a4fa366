"""Token files: finding them, telling their formats, reading and writing them."""
