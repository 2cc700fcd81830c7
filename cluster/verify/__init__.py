"""Checks that every way of running a model gives the answer of the plain way."""
