"""Attention and expert workers. Nothing here imports Ray."""
