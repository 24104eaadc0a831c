"""Prediction split in two: what depends only on the image, and what depends on the prompts."""
