"""Writes an output that was laid out: on threads and ranks, and whole or not at all."""
