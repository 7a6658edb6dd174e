"""`ascwfbp plan`: a schedule from files or figures, with no torch and no cluster."""
