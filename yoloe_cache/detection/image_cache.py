"""Images' features in the cache, under the content of the pixels."""

import json
import warnings
from collections.abc import Callable, Sequence

import numpy as np
from blake3 import blake3

from cache_core import Budget, BytesCodec, Cache, Codec, Namespace, make_key, packing
from cache_core.budget import GB, MB
from yoloe_cache.media.pictures import Picture, decoder_versions
from yoloe_cache.network.backbone import Array, Backbone, Features, Masks, to_numpy

IMAGES = Namespace("images", default_hot_bytes=512 * MB, default_disk_bytes=8 * GB)
FILES = Namespace("image-files", default_hot_bytes=4 * MB, default_disk_bytes=64 * MB)


def _arrays(features: Features) -> list[Array]:
    return [features.boxes, *features.levels, *(features.masks or ())]


def _features(size: tuple[int, int], levels: int, arrays: list[Array]) -> Features:
    masks = arrays[1 + levels :]
    return Features(size, arrays[0], tuple(arrays[1 : 1 + levels]), Masks(*masks) if masks else None)


class FeaturesCodec(Codec[Features]):
    """Stores features in float32, because float16 would move logits by 0.03."""

    latest_size = 0

    def encode(self, value: Features) -> bytes:
        notes = {"size": value.size, "levels": len(value.levels)}
        return packing.pack([to_numpy(array) for array in _arrays(value)], notes)

    def decode(self, data: memoryview) -> Features:
        arrays, notes = packing.unpack(data)
        return _features(tuple(notes["size"]), notes["levels"], arrays)

    def size(self, value: Features) -> int:
        self.latest_size = size = sum(array.nbytes for array in _arrays(value))
        return size

    def snapshot(self, value: Features) -> Features:
        # A view would keep its whole batch alive, and the pyramid is not worth its size.
        own = [array.copy() if isinstance(array, np.ndarray) else array.clone() for array in _arrays(value)]
        return _features(value.size, len(value.levels), own)


class ImageCache(Cache[Features]):
    def __init__(self, location: str, budget: Budget | None) -> None:
        self._features_codec = FeaturesCodec()
        self._files = Cache(FILES, BytesCodec(), location, write_behind=True)
        super().__init__(IMAGES, self._features_codec, location, budget=budget, write_behind=True)

    def identify(self, picture: Picture) -> str:
        """Return the pixels' digest. A file whose bytes were seen isn't decoded for it, or for its shape."""
        if picture.file_bytes is not None and "digest" not in vars(picture):
            key = make_key(decoder_versions(), blake3(picture.file_bytes).digest())
            (facts,) = self._files.get_or_compute_many(
                [key], lambda _: [json.dumps([picture.digest, *picture.shape]).encode()]
            )
            digest, height, width = json.loads(facts)
            picture.digest, picture.shape = digest, (height, width)
        return picture.digest

    def features(
        self,
        backbone: Backbone,
        digests: Sequence[str],
        network_input: Callable[[list[int]], Array],
        size: Sequence[int],
        is_rectangular: bool,
        masks: bool,
    ) -> list[Features]:
        """Return features for each digest of pixels. `network_input` gets the places of the misses."""
        # Stored keys spell full precision as False.
        settings = repr((list(size), is_rectangular, backbone.lowered_precision or False))
        keys = [make_key(backbone.identity, settings, digest) for digest in digests]
        found: dict[str, Features] = {}
        if backbone.has_masks and not masks:  # The smaller entry will do, and so will a whole one.
            whole_keys, keys = keys, [make_key(key, "without masks") for key in keys]
            found = self._any_of(keys, whole_keys)

        def compute(missing: list[str]) -> list[Features]:
            computed = backbone.features(network_input([keys.index(key) for key in missing]))
            return [backbone.with_masks(features) for features in computed] if masks else computed

        if wanted := [key for key in keys if key not in found]:
            found |= zip(wanted, self.get_or_compute_many(wanted, compute), strict=True)
        return [found[key] for key in keys]

    def flush(self) -> None:
        super().flush()
        self._files.flush()

    def warn_unless_it_holds(self, count: int) -> None:
        """Warn if `count` images of the latest one's size would exceed the budget."""
        if (needed := count * self._features_codec.latest_size) > (capacity := self.capacity):
            warnings.warn(
                f"These images need about {needed / MB:,.0f} MB, and the image cache's budget is "
                f"{capacity / MB:,.0f} MB, so a second pass will get no hits. Raise the budget.",
                stacklevel=2,
            )

    def _any_of(self, keys: list[str], other_keys: list[str]) -> dict[str, Features]:
        """Look up each key or else its other key, and count only the hits."""
        found: dict[str, Features] = {}
        for choices in (keys, other_keys):
            wanted = {choice: key for choice, key in zip(choices, keys, strict=True) if key not in found}
            values, fetched = self.peek_many(wanted)
            if values:
                self.touch(values)
                self.count({"hits": len(values)}, len(values) - len(fetched))
                found |= {wanted[choice]: value for choice, value in values.items()}
        return found
