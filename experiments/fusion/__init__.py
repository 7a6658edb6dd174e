"""Trains three models eager, compiled whole, under DDPOptimizer, and with the joint search."""
