"""ONNX Runtime's optimised graphs in the cache, since optimising takes longer than a frame."""

from collections.abc import Callable

from cache_core import Cache, Codec, Namespace, make_key, packing
from cache_core.budget import GB
from yoloe_cache.network.backbone import Array
from yoloe_cache.runtimes.sessions import Run, Session

NETWORKS = Namespace("networks", 1, default_hot_bytes=0, default_disk_bytes=4 * GB)


class _ArraysCodec(Codec[list[Array]]):
    def encode(self, value: list[Array]) -> bytes:
        return packing.pack(value)

    def decode(self, data: memoryview) -> list[Array]:
        return packing.unpack(data)[0]

    def size(self, value: list[Array]) -> int:
        return sum(array.nbytes for array in value)


class KeptSession(Session):
    """Optimises the graph with that digest once for each build of ONNX Runtime and kind of processor."""

    def __init__(self, read_graph: Callable[[], bytes], digest: str, location: str, in_place: bool) -> None:
        super().__init__("onnx", read_graph)
        self._digest, self._location, self._in_place = digest, location, in_place

    def compile(self, threads: int) -> Run:
        from yoloe_cache.runtimes.onnx_runtime import OptimisedGraph, load_optimised, optimise, target

        cache, key = Cache(NETWORKS, _ArraysCodec(), self._location), make_key(self._digest, target())
        if kept := cache.get(key):
            return load_optimised(OptimisedGraph(*kept), threads, self._in_place)
        graph = self._read_graph()
        try:
            optimised = optimise(graph)
            run = load_optimised(optimised, threads, self._in_place)
        except Exception:  # With no room for temporary files, the runtime raises errors of its own.
            return super().compile(threads)
        cache.put(key, list(optimised))
        return run
