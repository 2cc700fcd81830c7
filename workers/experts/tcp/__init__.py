"""Experts on other hosts."""
