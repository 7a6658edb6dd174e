"""Tuned programs against the same work in plain torch.distributed calls."""
