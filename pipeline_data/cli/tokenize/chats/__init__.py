"""From a record of a chat to its text, and the parts of the text that have loss."""
