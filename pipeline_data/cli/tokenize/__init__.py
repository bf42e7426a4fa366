"""The command `tokenize`. command.py runs it, and every command loads arguments.py."""
