"""Prefixes on llama.cpp. Nothing here needs torch."""
