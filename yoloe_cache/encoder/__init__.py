"""Turning class names into vectors."""
