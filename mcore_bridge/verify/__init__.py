"""Checks that stand apart from the conversion."""
