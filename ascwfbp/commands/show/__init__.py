"""`ascwfbp show`: what a file holds."""
