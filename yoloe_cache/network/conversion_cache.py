"""Converted checkpoints in the cache, so that only the first run imports torch."""

import secrets
from collections.abc import Callable
from typing import TYPE_CHECKING

from cache_core import BytesCodec, Cache, make_key
from cache_core.stores.locations import MEMORY
from yoloe_cache.messages import notices
from yoloe_cache.network.errors import ConversionError
from yoloe_cache.network.optimised_graphs import NETWORKS
from yoloe_cache.network.package import MANIFEST, Manifest, Package

if TYPE_CHECKING:
    from yoloe_cache.network.checkpoint import Checkpoint

LIBRARIES = "torch", "transformers", "ultralytics", "onnx", "onnxruntime"


def keeps_conversion(digest: str, without_nms: bool, location: str) -> bool:
    """Tell whether the cache has this conversion, or would keep it for a later process."""
    if location == MEMORY:
        return False
    cache, probe = Cache(NETWORKS, BytesCodec(), location), make_key("probe", secrets.token_hex())
    if cache.peek_many([make_key(_root(digest, without_nms), MANIFEST)])[0]:
        return True
    cache.put(probe, b"1")
    is_kept = bool(cache.peek_many([probe])[0])
    cache.delete(probe)
    return is_kept


def converted(
    load: Callable[[], "Checkpoint"], digest: str, name: str, without_nms: bool, location: str
) -> Package:
    """Convert the checkpoint with that file digest, once. A failure is remembered until a library changes."""
    cache, root = Cache(NETWORKS, BytesCodec(), location), _root(digest, without_nms)
    fresh: dict[str, bytes] = {}

    def read(file: str) -> bytes:
        if data := fresh.get(file) or cache.get(make_key(root, file)):
            return data
        refusal = make_key(root, *map(_version, LIBRARIES))
        if reason := cache.peek_many([refusal])[0].get(refusal):
            raise ConversionError(reason.decode())
        checkpoint = load()
        from yoloe_cache.network.conversion import convert

        notices.info("Converting the model to ONNX and checking it, once, so that later runs start quickly.")
        try:
            fresh.update(convert(checkpoint, name, without_nms, location))
        except ConversionError as error:
            if not isinstance(error.__cause__, MemoryError | OSError | ImportError):  # Those may pass.
                cache.put(refusal, str(error).encode())
            raise
        cache.put_many({make_key(root, name): data for name, data in fresh.items()})
        return fresh[file]

    return Package(Manifest.parse(read(MANIFEST), "The converted model"), read)


def _root(digest: str, without_nms: bool) -> str:
    return make_key(digest, repr(without_nms))


def _version(package: str) -> str:
    from importlib.metadata import version  # Slow to import, and a warm start doesn't come here.

    try:
        return version(package)
    except ModuleNotFoundError:
        return ""
