"""Searching a photo archive by any text, from an index of each image's likeliest objects."""
