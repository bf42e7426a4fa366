"""Where files are kept. This layer lists, sizes and reads them, and knows nothing of tokens."""
