"""Why a model can't run as a `Backbone`."""


class NeedsUltralyticsError(ValueError):
    def __init__(self, cause: str) -> None:
        self.cause = cause
        super().__init__(f"{cause} CachedYOLOE runs such a model.")


class FixedClassesError(NeedsUltralyticsError):
    """The classes are part of the network, so there is nothing to split."""

    def __init__(self, model: object, reason: str) -> None:
        super().__init__(f"The classes of {model} can't change: {reason}.")


class ConversionError(ValueError):
    """The network can't be exported, or its graph gives other results."""
