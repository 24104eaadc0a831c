"""Whole responses, replayed for equal requests."""
