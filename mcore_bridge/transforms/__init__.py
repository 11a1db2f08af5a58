"""Stores that compute: each wraps another store."""
