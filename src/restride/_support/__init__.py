"""Errors, dtypes and caches that every layer shares."""
