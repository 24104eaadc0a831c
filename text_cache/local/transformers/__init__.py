"""The prefix cache on transformers."""
