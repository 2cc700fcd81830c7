"""Verifying drafts, and choosing their length."""
