"""How the documents of a source become numbered rows, and the pieces of each row."""

from . import packed, windows  # noqa: F401 (importing a kind of row makes its name known)
