"""The `ascwfbp` command. Each folder is one subcommand, and its `command.py` is the way in.

Only the chosen one is imported, since torch loads slowly and most need none.
"""
