"""Prompt modules and documents: texts whose KV is computed once, and then combined freely."""

DEFAULT_RECOMPUTE = 0.3
