"""Helpers for training code."""
