"""Whole responses: when two requests are equal, which answers are kept, and how they are stored."""
