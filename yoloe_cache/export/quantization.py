"""Making a converted detector 8-bit: faster, and approximate."""

import logging
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from cache_core.budget import MB
from cache_core.files import draft_folder
from cache_core.installs import needing_full_install
from yoloe_cache.media.frames import Fault, read_frames
from yoloe_cache.media.letterbox import letterbox
from yoloe_cache.media.pictures import Picture, Pixels
from yoloe_cache.media.sources import Source
from yoloe_cache.network.graph_backbone import graph_input
from yoloe_cache.network.package import FEATURES_GRAPH, MASKS_GRAPH
from yoloe_cache.runtimes.onnx_runtime import compile_graph  # Before its quantizer: it turns telemetry off.
from yoloe_cache.runtimes.threads import thread_count

with needing_full_install("Exporting in int8"):
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic, quantize_static

MAX_PHOTOS = 128
MAX_PHOTO_BYTES = 256 * MB  # Of all of them, at the network's input size.
FRAME_STEP = 30  # Neighbouring frames of a video add little.
# What lies between convolutions. In 8 bits too, it spares ONNX Runtime the conversions around each one.
LINKS = ("Sigmoid", "Mul", "Add", "Concat", "Slice", "MaxPool", "Resize")


def calibration_photos(sources: Sequence[Source], size: Sequence[int], stride: int) -> list[Pixels]:
    """Return letterboxed pictures that are spread evenly over the sources."""
    wanted = max(min(MAX_PHOTOS, MAX_PHOTO_BYTES // (size[0] * size[1] * 3)), 1)
    count = min(wanted, len(sources))
    photos = []
    for source in (sources[n * len(sources) // count] for n in range(count)):
        for frame in islice(read_frames([source], _decoded), 0, wanted // count * FRAME_STEP, FRAME_STEP):
            if isinstance(frame, Fault):
                warnings.warn(f"Skipped {source.path!r}: {frame.cause}.", stacklevel=1)
            else:
                photos.append(letterbox(frame.picture.pixels, size, stride))
    if not photos:
        raise ValueError("None of the photos for --int8 can be read.")
    return photos


def quantized(files: Mapping[str, bytes], photos: Sequence[Pixels]) -> dict[str, bytes]:
    """Return a `Package`'s graphs in 8 bits, with the same inputs and outputs."""
    graphs = {FEATURES_GRAPH: _quantized(files[FEATURES_GRAPH], _inputs(photos))}
    if MASKS_GRAPH in files:
        outputs = map(compile_graph(graphs[FEATURES_GRAPH], thread_count()), _inputs(photos))
        pyramids = (
            {name: output[name] for name in output if name.startswith("pyramid")} for output in outputs
        )
        graphs[MASKS_GRAPH] = _quantized(files[MASKS_GRAPH], pyramids)
    return graphs


def quantized_transformer(graph: bytes) -> bytes:
    """Return OWL's graph with 8-bit weights. It finds its activations' ranges as it runs, with no photos."""
    # The heads stay in float32.
    nodes = onnx.load_from_string(graph).graph.node
    layers = [node.name for node in nodes if node.op_type == "MatMul" and "/encoder/" in node.name]
    return _through_files(graph, partial(quantize_dynamic, nodes_to_quantize=layers))


def _decoded(path: str) -> Picture:
    return Picture(Picture(path).pixels)


def _inputs(photos: Iterable[Pixels]) -> Iterator[dict[str, Any]]:
    return ({"image": graph_input(photo)} for photo in photos)


def _quantized(graph: bytes, inputs: Iterator[dict[str, Any]]) -> bytes:
    quantize = partial(
        quantize_static,
        calibration_data_reader=SimpleNamespace(get_next=lambda: next(inputs, None)),
        op_types_to_quantize=["Conv", *LINKS],
        nodes_to_quantize=_inner_nodes(onnx.load_from_string(graph).graph),
        activation_type=QuantType.QUInt8,
    )
    return _through_files(graph, quantize)


def _through_files(graph: bytes, quantize: Callable[..., None]) -> bytes:
    with draft_folder(Path(tempfile.gettempdir())) as folder, _without_advice():
        source, target = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        source.write_bytes(graph)
        # Sums of full 8-bit weights overflow on processors without VNNI.
        quantize(source, target, per_channel=True, reduce_range=True)
        return target.read_bytes()


def _inner_nodes(graph: onnx.GraphProto) -> list[str]:
    """Name the convolutions that have a SiLU, and the links after them.

    That leaves attention, box decoding and the mask coefficients in float32.
    """
    readers: dict[str, dict[str, onnx.NodeProto]] = defaultdict(dict)
    for node in graph.node:
        for name in node.input:
            readers[name][node.op_type] = node

    def is_inner(convolution: onnx.NodeProto) -> bool:
        silu = readers[convolution.output[0]]
        if silu.keys() != {"Sigmoid", "Mul"}:
            return False
        after = readers[silu["Mul"].output[0]]
        # These are the pyramid's maps. With 8 bits here and a free input size, OpenVINO gives wrong results.
        return not {"Shape", "Conv"} <= after.keys()

    names, tensors = [], set[str]()
    for node in graph.node:
        is_link = node.op_type in LINKS and not tensors.isdisjoint(node.input)
        if is_link or (node.op_type == "Conv" and is_inner(node)):
            names.append(node.name)
            tensors.update(node.output)
    return names


@contextmanager
def _without_advice() -> Iterator[None]:
    """Hide the quantizer's logged advice to preprocess graphs, which ours don't need."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return "pre-processing" not in record.getMessage()

    logging.root.addFilter(is_wanted)
    try:
        yield
    finally:
        logging.root.removeFilter(is_wanted)
