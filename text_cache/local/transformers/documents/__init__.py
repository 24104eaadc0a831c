"""Prompt modules and documents: texts whose KV is computed once, and then combined freely."""
