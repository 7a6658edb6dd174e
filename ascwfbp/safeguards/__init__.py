"""Keeps an ordinary script right: `.grad` is the mean when it looks, and replicas stay alike.

Each plugs into an engine from above, and a front end chooses which it needs.
"""
