"""Why a model can't run as a `Backbone`."""


class NeedsUltralyticsError(ValueError):
    def __init__(self, cause: str) -> None:
        self.cause = cause
        super().__init__(f"{cause} CachedYOLOE runs such a model.")


class ConversionError(ValueError):
    """The network can't be exported, or its graph gives other results."""
