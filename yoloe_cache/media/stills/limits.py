"""How large a picture may be, and the error for one that can't be read."""

MAX_PIXELS = 250_000_000
MAX_FILE_BYTES = 4 * 10**9
MAX_DECODED_BYTES = 4 * 10**9  # A TIFF may have any number of bands.


class UnreadableImageError(ValueError):
    def __init__(self, name: str, cause: str) -> None:
        super().__init__(f"Can't read {name}: {cause}.")
        self.cause = cause


def check_size(name: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        cause = f"it has {width:,} x {height:,} pixels, and the limit is {MAX_PIXELS:,} in all"
        raise UnreadableImageError(name, cause)
