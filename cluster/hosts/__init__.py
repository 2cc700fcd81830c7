"""Experts on hosts of their own: who holds which, and how that changes on a live cluster."""
