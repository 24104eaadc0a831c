"""Which weights a checkpoint has."""

from typing import NamedTuple

USUAL_ENCODER = "mobileclip:blt"  # What Ultralytics uses for a checkpoint that names none.


class Fingerprint(NamedTuple):
    """SHA-256 of all of a checkpoint's weights, and of all but its mask branch."""

    weights: str
    detector: str

    def fits(self, other: "Fingerprint") -> bool:
        """Tell whether the weights are the same, or one model is the other without its masks."""
        return self.weights in other or other.weights in self
