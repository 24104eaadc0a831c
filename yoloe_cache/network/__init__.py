"""The network up to where the classes come in: its contract, its runtimes, and converting between them."""
