"""The parts of the command `tokenize`."""
