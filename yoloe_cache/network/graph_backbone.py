"""A converted detector on ONNX Runtime or OpenVINO. Needs no torch."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cache_core.stores.locations import MEMORY
from yoloe_cache.network.backbone import Array, Backbone, Features, Masks
from yoloe_cache.network.linear import linear
from yoloe_cache.network.optimised_graphs import KeptSession
from yoloe_cache.network.package import FEATURES_GRAPH, MASKS_GRAPH, Package
from yoloe_cache.runtimes.sessions import Session


def graph_input(image: NDArray[Any]) -> NDArray[np.float32]:
    """Turn a BGR image into (1, 3, height, width), in RGB from 0 to 1."""
    planes = image.transpose(2, 0, 1)[None, ::-1]
    return np.asarray(np.divide(planes, np.float32(255), dtype=np.float32, order="C"))


class GraphBackbone(Backbone):
    """Runs a package's graphs. The cache at `location` keeps what ONNX Runtime makes of them."""

    def __init__(self, package: Package, runtime: str, location: str = MEMORY) -> None:
        manifest = package.manifest
        super().__init__(package.projections, MASKS_GRAPH in manifest.files, manifest.without_nms)
        self.runtime, self._levels = runtime, range(manifest.levels)
        self._identity = manifest.identity_on(runtime)

        def session(graph: str) -> Session:
            if runtime == "onnx" and location != MEMORY and graph in manifest.files:
                in_place = manifest.family.is_transformer and not manifest.is_approximate
                return KeptSession(partial(package.read, graph), manifest.files[graph], location, in_place)
            return Session(runtime, partial(package.read, graph))

        self._features, self._masks = session(FEATURES_GRAPH), session(MASKS_GRAPH)

    @property
    def identity(self) -> str:
        return self._identity

    def features(self, images: Array) -> list[Features]:
        return [self._of_one(image) for image in images]

    def masks(self, pyramid: Sequence[Any]) -> Masks:
        outputs = self._masks({f"pyramid{level}": pyramid[level] for level in self._levels})
        return Masks(outputs["coefficients"][0], outputs["prototypes"][0])

    def linear(self, rows: Array, weight: Array, bias: Array | None = None) -> Array:
        return linear(rows, weight, bias)

    def _of_one(self, image: NDArray[Any]) -> Features:
        outputs = self._features({"image": graph_input(image)})
        levels = tuple(outputs[f"features{level}"][0] for level in self._levels)
        pyramid = [outputs[f"pyramid{level}"] for level in self._levels] if self.has_masks else []
        return Features((image.shape[0], image.shape[1]), outputs["boxes"][0], levels, None, pyramid)
