"""How the documents of a source become numbered rows, and the pieces of each row."""

from . import packed, shuffled, windows  # noqa: F401 (importing a kind makes its name known)
