"""Weights on their way into a live model and out of it."""
