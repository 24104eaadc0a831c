"""Writing a detector that runs without torch."""
