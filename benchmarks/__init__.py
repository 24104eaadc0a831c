"""Each module prints ours beside its peer, measured in one run. Run it as `python -m benchmarks.NAME`."""
