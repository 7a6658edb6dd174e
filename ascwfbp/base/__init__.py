"""Plumbing that every layer may use: errors, deadlines, files, text and races. No torch."""
