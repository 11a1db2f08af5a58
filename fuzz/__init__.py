"""Fuzzing of the parsers that were written for this project."""
