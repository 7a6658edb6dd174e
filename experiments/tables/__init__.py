"""Saved figures as Markdown and as plots. Nothing here measures."""
