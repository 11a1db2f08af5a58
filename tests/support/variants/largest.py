"""Tiny models with more than one residual stream."""

VARIANTS = {}
COVERING = []
MAKERS = {}
