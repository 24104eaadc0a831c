"""Reusing the start of a local model's prompt."""
