"""Our cache in front of a `llama-server`. Nothing here needs llama-cpp-python or torch."""
