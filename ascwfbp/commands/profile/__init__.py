"""`ascwfbp profile`: measures a network, or a model's layers."""
