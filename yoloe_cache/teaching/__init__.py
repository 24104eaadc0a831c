"""Measuring how well classes are found in labelled pictures, and teaching them from those."""
