"""Writing the folder that `Detector` opens without torch, as in docs/export.md."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from cache_core import make_key
from cache_core.files import draft_folder, user_path
from cache_core.stores.locations import Location
from yoloe_cache.encoder import exported
from yoloe_cache.encoder.vectors import TextVectors
from yoloe_cache.media.sources import find_sources
from yoloe_cache.messages import DamagedExportError
from yoloe_cache.network import package
from yoloe_cache.network.loading import open_model

FILES = {
    *(package.MANIFEST, package.HEAD, package.FEATURES_GRAPH, package.MASKS_GRAPH),
    *(exported.RECORD, *exported.FILES),
}
MIN_FILES = 3  # A damaged export may have lost its manifest; fewer of these names may be chance.


def export(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    encoder: str | None = None,
    cache: Location = None,
    with_encoder: bool = False,
    without_nms: bool = False,
    imgsz: int | None = None,
    int8_photos: Sequence[str] = (),
) -> None:
    """Write the folder, in int8 if `int8_photos` names files, folders or globs to calibrate with."""
    if package.is_export(model):
        raise ValueError(f"{model} is already an export. Give its checkpoint.")
    folder = user_path(output).resolve()  # Write through a symbolic link rather than replace it.
    _check_destination(folder)
    sources = find_sources(int8_photos) if int8_photos else []
    vectors = TextVectors(encoder, cache, None)
    opened = open_model(model, "onnx", "cpu", without_nms, vectors.location, vectors.digests)
    assert opened.package  # Every model on a graph runtime has one.
    vectors.use_model(opened.path, opened.head.encoder)
    manifest = opened.package.manifest
    size = opened.head.input_size(imgsz)
    files = {name: opened.package.read(name) for name in manifest.files}
    with _replacing_folder(folder) as draft:
        vectors.export_encoder(manifest.encoder, draft, with_encoder)
        if sources:
            from yoloe_cache.export.quantization import calibration_photos, quantized, quantized_transformer

            if manifest.family.is_transformer:
                files[package.FEATURES_GRAPH] = quantized_transformer(files[package.FEATURES_GRAPH])
            else:
                files |= quantized(files, calibration_photos(sources, size, manifest.stride))
            identity = make_key(*sorted(package.file_digests(files).values()))
            manifest = replace(manifest, precision="int8", identity=identity)
        manifest = replace(manifest, model=opened.head.name, imgsz=size, files=package.file_digests(files))
        for name, data in (files | {package.MANIFEST: manifest.to_bytes()}).items():
            (draft / name).write_bytes(data)


def _check_destination(folder: Path) -> None:
    """Refuse a folder unless it is new, empty or an earlier export, because it is replaced whole."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise ValueError(f"{folder} is a file. An export is a folder.")
    if folder == Path.cwd() or folder.is_mount():
        raise ValueError(f"An export replaces its whole folder. Give one inside {folder}.")
    names = set()
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        if path.is_dir() and not path.is_symlink() and any(file.startswith(f"{name}/") for file in FILES):
            continue
        if path.name == ".DS_Store":  # macOS leaves one in any folder that was looked at.
            continue
        if name not in FILES or not path.is_file():
            raise _foreign(folder, name)
        names.add(name)
    if 0 < len(names) < MIN_FILES:
        raise _foreign(folder, min(names))
    with suppress(FileNotFoundError, DamagedExportError):  # That of a later release stays.
        package.Manifest.parse((folder / package.MANIFEST).read_bytes(), folder / package.MANIFEST)


def _foreign(folder: Path, name: str) -> ValueError:
    return ValueError(f"{folder} holds {name}, which is no part of an export. Move it, or give a new folder.")


@contextmanager
def _replacing_folder(folder: Path) -> Iterator[Path]:
    """Yield a draft that takes the folder's place only if the block finishes."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with draft_folder(folder.parent) as workspace:
        draft, former = workspace / "new", workspace / "former"
        draft.mkdir()
        yield draft
        _check_destination(folder)  # Again, since a calibration takes minutes.
        try:
            with suppress(FileNotFoundError):
                folder.rename(former)
            draft.rename(folder)
        finally:
            if former.exists() and not folder.exists():
                former.rename(folder)
