"""Reusing the keys and values that a language model computed for a prefix."""
