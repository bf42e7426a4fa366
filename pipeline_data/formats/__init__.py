"""One module for each format of tokens, and for the files that lie beside them."""
