"""Why a model can't run as a `Backbone`."""


class FixedClassesError(ValueError):
    """The classes are part of the network, so there is nothing to split."""

    def __init__(self, model: object, reason: str) -> None:
        self.cause = f"The classes of {model} can't change: {reason}."
        super().__init__(f"{self.cause} CachedYOLOE runs such a model.")


class ConversionError(ValueError):
    """The network can't be exported, or its graph gives other results."""
