"""Opening the model that a user names, on the runtime that suits it."""

import ctypes
import os
import re
import sys
import warnings
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from cache_core.digests import Digests, file_state
from cache_core.files import user_path
from yoloe_cache import weights
from yoloe_cache.media import mistakes
from yoloe_cache.network.backbone import Backbone
from yoloe_cache.network.conversion_cache import converted, keeps_conversion
from yoloe_cache.network.errors import ConversionError, NeedsUltralyticsError
from yoloe_cache.network.graph_backbone import GraphBackbone
from yoloe_cache.network.linear import linear
from yoloe_cache.network.model import Model
from yoloe_cache.network.package import MANIFEST, Package, is_export
from yoloe_cache.network.patch_examples import patch_embedder
from yoloe_cache.runtimes.sessions import GRAPH_RUNTIMES, compiler
from yoloe_cache.vocabulary.embedder import PromptHead
from yoloe_cache.vocabulary.examples import BoxEmbedder
from yoloe_cache.weights import hub

if TYPE_CHECKING:
    from yoloe_cache.network.checkpoint import Checkpoint

RUNTIMES = ("auto", "torch", *GRAPH_RUNTIMES)


def open_model(
    name: str | os.PathLike[str],
    runtime: str,
    device: str | int | None,
    without_nms: bool | None,
    location: str,
    digests: Digests,
) -> Model:
    """Open a checkpoint or an export. `without_nms` is None if the user hasn't said."""
    if runtime not in RUNTIMES:
        raise ValueError(f"The runtime is one of {', '.join(RUNTIMES)}, not {runtime!r}.")
    is_cpu = device is None or str(device).lower() == "cpu"
    if runtime in GRAPH_RUNTIMES and not is_cpu:
        raise ValueError(f"The {runtime} runtime runs on the CPU. For device {device}, use torch.")
    if runtime == "openvino":
        compiler(runtime)  # If it is missing, say so before any work.
    graph_runtime = "onnx" if runtime == "auto" else runtime
    if is_export(path := user_path(name).absolute()):
        if runtime == "torch" or not is_cpu:
            raise ValueError(
                f"{name} is an export, which runs on the CPU. For torch or a GPU, give its checkpoint."
            )
        return _exported(path, graph_runtime, without_nms, location, digests)
    file = hub.locate(name) or weights.locate_checkpoint(name)
    if file is None:
        raise _not_a_checkpoint(name, path)
    if file.is_dir():
        hub.family_of(file)  # It refuses any other kind of model.
        if without_nms:
            raise ValueError(f"{name} always needs NMS. Only YOLOE-26 has a branch without it.")
    load = cache(partial(_load, file, _state(file)))
    digest = partial(hub.digest_of, file, digests) if file.is_dir() else partial(digests.of_file, file)
    is_converted = runtime in GRAPH_RUNTIMES
    if device is None and not is_converted and not _torch_has_gpu():
        device = "cpu"
    if runtime == "auto" and is_cpu and device is not None:
        # With nowhere to keep a conversion, every process would pay for it.
        is_converted = keeps_conversion(digest(), bool(without_nms), location)
    if is_converted:
        try:
            package = converted(load, digest(), _npz_name(file), bool(without_nms), location)
            backbone = GraphBackbone(package, graph_runtime, location)
            return _on_graphs(file, package, backbone, _npz_name(file), partial(_box_embedder, load))
        except ConversionError as error:
            if runtime != "auto":
                raise ConversionError(f"{file} can't run on {runtime}: {error}. Use torch.") from error
            warnings.warn(f"{file} runs on torch, because it didn't convert: {error}.", stacklevel=3)
    return _on_torch(file, load, device, bool(without_nms), digests)


def _not_a_checkpoint(name: str | os.PathLike[str], path: Path) -> Exception:
    kind = mistakes.kind_of(name)
    if kind == mistakes.FOLDER and not (path / "metadata.yaml").exists() and not path.suffix:
        return ValueError(f"{name} is a folder with no {MANIFEST} or {hub.CONFIG}, so it is not a model.")
    if kind is None and not path.exists() and not path.suffix:
        return FileNotFoundError(f"The model {name} does not exist.{hub.why_not_downloaded(name)}")
    # Ultralytics takes a server's address, its own exports, and an architecture in YAML or OpenVINO's XML.
    is_architecture = kind == mistakes.CLASS_FILE and (
        not path.is_file() or re.search(rb"backbone\s*:|<net ", path.read_bytes())
    )
    if kind is None or kind in (mistakes.ADDRESS, mistakes.FOLDER) or is_architecture:
        return NeedsUltralyticsError(
            f"{name} is neither a local .pt file nor a folder from yoloe-cache export."
        )
    cause = mistakes.mistaken_for("a checkpoint or an export", kind)
    return ValueError(f"Can't use {mistakes.without_password(name)} as the model: {cause}.")


def _exported(folder: Path, runtime: str, without_nms: bool | None, location: str, digests: Digests) -> Model:
    package = Package.in_folder(folder, digests)
    if without_nms not in (None, package.manifest.without_nms):
        raise ValueError(
            f"{folder} was exported with{'out' * (not without_nms)} NMS. Export it again to change that."
        )

    def refuse_examples(_: list[int]) -> BoxEmbedder:
        raise ValueError(
            "An export can't embed new example boxes. Save them to an NPZ file with its checkpoint."
        )

    backbone = GraphBackbone(package, runtime, location)
    return _on_graphs(folder, package, backbone, package.manifest.model, refuse_examples)


def _on_graphs(
    path: Path,
    package: Package,
    backbone: Backbone,
    name: str,
    box_embedder: Callable[[list[int]], BoxEmbedder],
) -> Model:
    manifest, family = package.manifest, package.manifest.family
    head = PromptHead(
        name=name,
        fingerprint=manifest.fingerprint,
        encoder=manifest.encoder,
        engine=backbone.runtime,
        text_layer=package.text_layer,
        linear=linear,
        width=backbone.projections[0].bias.size,
        imgsz=manifest.imgsz,
        stride=manifest.stride,
        box_embedder=partial(patch_embedder, backbone, family) if family.is_transformer else box_embedder,
        family=family,
    )
    classes = package.classes and package.classes.made_with(head.fingerprint)
    return Model(path, backbone, head, classes, package)


def _on_torch(
    file: Path,
    load: Callable[[], "Checkpoint"],
    device: str | int | None,
    without_nms: bool,
    digests: Digests,
) -> Model:
    checkpoint = load()
    from yoloe_cache.network import torch_backbone
    from yoloe_cache.upstream.networks import remembered_fingerprint

    backbone, family = checkpoint.backbone(device, without_nms), checkpoint.family
    head = PromptHead(
        name=_npz_name(file),
        fingerprint=remembered_fingerprint(checkpoint.network, digests, _state(file)),
        encoder=checkpoint.encoder,
        engine=str(backbone.device),
        text_layer=checkpoint.text_layer,
        linear=torch_backbone.linear,
        width=backbone.projections[0].bias.size,
        imgsz=checkpoint.imgsz,
        stride=checkpoint.stride,
        box_embedder=(
            partial(patch_embedder, backbone, family)
            if family.is_transformer
            else partial(_box_embedder, load)
        ),
        family=family,
    )
    return Model(file, backbone, head, checkpoint.classes and checkpoint.classes.made_with(head.fingerprint))


def _load(file: Path, state: str) -> "Checkpoint":
    from yoloe_cache import upstream  # noqa: F401 (it says which install has torch)
    from yoloe_cache.network.checkpoint import OwlCheckpoint, YoloeCheckpoint

    checkpoint = OwlCheckpoint(file) if file.is_dir() else YoloeCheckpoint(file)
    if _state(file) != state:  # Its results would be stored under the former file's digest.
        raise ValueError(f"{file} has changed since it was opened. Open it again.")
    return checkpoint


def _state(file: Path) -> str:
    return file_state(hub.files_of(file) if file.is_dir() else [file])


def _box_embedder(load: Callable[[], "Checkpoint"], size: list[int]) -> BoxEmbedder:
    network = load().network
    from yoloe_cache.upstream.predictors import box_embedder

    return box_embedder(network, size)


def _npz_name(file: Path) -> str:
    return hub.name_of(file) if file.is_dir() else file.stem.removesuffix("-seg")


def _torch_has_gpu() -> bool:
    """Look for a GPU. This imports torch only if it is built for one whose driver the machine has."""
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    libraries = Path(spec.origin).with_name("lib")
    has_rocm = Path("/dev/kfd").exists() and any(libraries.glob("*torch_hip*"))
    if not (has_rocm or (any(libraries.glob("*torch_cuda*")) and _has_cuda_device())):
        return False
    import torch

    try:
        torch.cuda.init()
    except RuntimeError:  # There is none, or this is a fork of a process that has used it.
        return False
    return torch.cuda.is_available()


def _has_cuda_device() -> bool:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return bool(driver.cuInit(0) == 0)  # It fails if no device is visible.
