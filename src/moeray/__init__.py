"""Serve very large mixture-of-experts models from one GPU and a lot of RAM."""
