"""The scripts that draw, train and score the small `shapes` model in `assets/`."""
