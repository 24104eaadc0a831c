"""Matching questions by meaning: an embedding finds candidates, and guards refuse the near misses."""
