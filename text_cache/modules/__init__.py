"""Prompt modules: texts whose KV is computed once, and then combined freely."""
