"""Saving pages to the prefix cache, and restoring them."""
