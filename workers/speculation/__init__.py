"""Guessing tokens cheaply, so that one step can confirm several."""
