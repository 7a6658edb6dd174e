"""Chosen layouts against DDP, the expert layout and one process, and what planning takes."""
