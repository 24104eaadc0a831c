"""Which files are images and videos, and which frames of a video are wanted. Light to import."""

from dataclasses import dataclass
from pathlib import Path


def _suffixes(names: str) -> frozenset[str]:
    return frozenset(f".{name}" for name in names.split())


WRITABLE_SUFFIXES = _suffixes("avif bmp jp2 jpeg jpg png tif tiff webp")
IMAGE_SUFFIXES = WRITABLE_SUFFIXES | _suffixes("dng heic heif jfif jpe mpo pbm pgm pnm ppm")
VIDEO_SUFFIXES = _suffixes(
    "3g2 3gp asf avi dv flv gif m2ts m4v mkv mov mp4 mpeg mpg mts mxf ogv vob webm wmv"
)
# Read when named, but not looked for in folders: .ts is also TorchScript and TypeScript, .mod is Go's.
NAMED_VIDEO_SUFFIXES = _suffixes(
    "264 265 dav f4v h264 h265 hevc m2t m2v mjpeg mjpg mod qt rm rmvb tod ts y4m"
)

_UNREAD_SUFFIXES = _suffixes(
    "3fr apng arw cr2 cr3 crw dcm exr fits hdr hif ico j2k jxl jxr nef nrw orf pcx pef pfm psd raf raw rw2 "
    "srw svg svs tga x3f 360 braw divx insp insv lrv m3u8 r3d swf wtv"
)


def looks_like_media(path: str) -> bool:
    """Tell whether the owner of a file that we don't read may expect it to be read."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".ts", ".mod"):
        return suffix in _UNREAD_SUFFIXES | NAMED_VIDEO_SUFFIXES
    if not Path(path).is_file():
        return False
    try:
        with Path(path).open("rb") as file:
            head = file.read(3 * 188)
    except OSError:
        return True
    return head[::188] == b"GGG" or head.startswith(b"\0\0\1\xba")  # MPEG's transport and program streams.


@dataclass(frozen=True)
class Clip:
    """Every `stride`-th frame from `start` up to but not including `end`, in seconds from the first frame."""

    stride: int = 1
    start: float = 0.0
    end: float | None = None

    def __post_init__(self) -> None:
        if self.end is not None and self.end <= self.start:
            raise ValueError(f"--end ({self.end:g} s) must be later than --start ({self.start:g} s).")


WHOLE = Clip()
