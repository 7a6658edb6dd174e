"""`python -m experiments`: the optimizer against its peers, on real ranks or simulated."""
