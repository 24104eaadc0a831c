"""Reading and writing videos. This is the only package that uses PyAV."""

from cache_core.installs import needing_extra

with needing_extra("video", "Video"):
    import av  # noqa: F401
