"""Notices when a script looks at `.grad`, so that what it sees is the mean over the ranks."""
