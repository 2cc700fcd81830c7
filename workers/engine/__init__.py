"""Continuous batching over a `Model`: scheduling, KV pages, sampling and prefix reuse."""
