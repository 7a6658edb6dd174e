"""`ascwfbp layout`: how to split a model over many devices, with no cluster."""
