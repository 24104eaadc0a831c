"""A reader for each kind of data set that people bring."""
