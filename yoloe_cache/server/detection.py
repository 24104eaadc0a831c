"""Detection over HTTP: `/v1/detect`, and DeepStack's API for camera software.

A request brings a picture's bytes and the names of classes. Nothing in it is taken as a path or an address.
"""

import asyncio
import io
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Generic, NamedTuple, TypeVar

import msgspec
import numpy as np
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from cache_core import Budget
from cache_core.stores.locations import MEMORY
from yoloe_cache.detection.detections import Detections
from yoloe_cache.detection.detector import NoClassesError
from yoloe_cache.detection.image_cache import ImageCache
from yoloe_cache.labelling.labelled import record_of
from yoloe_cache.media.sources import Source
from yoloe_cache.media.stills.headers import header_of
from yoloe_cache.messages import quoted
from yoloe_cache.vocabulary.names import tidy
from yoloe_cache.vocabulary.vocabulary import Vocabulary

if TYPE_CHECKING:
    from yoloe_cache.server.engine import Engine

WORKERS = 2  # One keeps all cores busy. The second lets a camera pass a slow request.
MAX_QUEUE = 64
MAX_CLASSES, MAX_NAME_CHARACTERS, MAX_PIXELS, MAX_IMGSZ = 2_000, 200, 64_000_000, 1920
FORMATS = ("JPEG", "MPO", "PNG", "WEBP", "HEIF", "AVIF", "BMP", "GIF")  # Their headers tell their cost.
SETTLE_SECONDS = 1.0
ALL_CLASSES = "all"  # As the name of a custom model.
FRIGATE_MAX_OBJECTS = 20  # One more crashes its detector.

T = TypeVar("T")


class FollowedFile(Generic[T]):
    """What `read` makes of a file, read again when the file changes. A bad version leaves the last value."""

    def __init__(self, path: Path, read: Callable[[Path], T]) -> None:
        self._path, self._read, self._lock = path, read, threading.Lock()
        self._version = self._version_now()
        self._value = read(path)

    def current(self) -> T:
        with self._lock, suppress(OSError):  # Some editors remove the file before they write it.
            version = self._version_now()
            # Half of a list of names is a valid list, so only time tells that its writer has finished.
            if version != self._version and abs(time.time() - version[0]) >= SETTLE_SECONDS:
                self._version = version
                try:
                    value = self._read(self._path)
                except (ValueError, TypeError, OSError, ImportError) as error:
                    warnings.warn(f"The former classes stay in use. {error}", stacklevel=1)
                else:
                    self._value = value if self._version_now() == version else self._value
        return self._value

    def _version_now(self) -> tuple[float, ...]:
        status = self._path.stat()
        return status.st_mtime, status.st_ctime, status.st_size, status.st_ino


class Options(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """What a request may say, in its query or its form. `Settings` checks the ranges."""

    classes: str | None = None
    conf: float | None = None
    iou: float | None = None
    max_det: int | None = None
    imgsz: Annotated[int, msgspec.Meta(ge=32, le=MAX_IMGSZ)] | None = None


class Call(NamedTuple):
    fields: dict[str, str]
    image: bytes
    file_name: str
    model: str  # The NAME in /v1/vision/custom/NAME.


def detection_routes(engine: "Engine") -> list[Route]:
    api = _Api(engine)

    def route(path: str, answer: Callable[[Call], Response], method: str = "POST") -> Route:
        return Route(path, partial(api.respond, answer), methods=[method])

    return [
        route("/v1/detect", api.detect),
        route("/v1/vision/detection", api.deepstack),
        route("/v1/vision/custom/list", lambda _: JSONResponse({"success": True, "models": [ALL_CLASSES]})),
        route("/v1/vision/custom/{model:path}", api.deepstack),
        route("/v1/vision/labelmap", api.label_map, "GET"),
    ]


class _Api:
    def __init__(self, engine: "Engine") -> None:
        self._engine, self._workers, self._queued = engine, asyncio.Semaphore(WORKERS), 0
        # On disk, a camera's frames would soon evict the features of the photos that are being labelled.
        self._detector = engine.detector.with_image_cache(ImageCache(MEMORY, Budget("128MB")))
        self._own: Callable[[], tuple[Vocabulary, dict[str, Any]]]
        if engine.own:
            self._own = engine.own
            return
        if isinstance(engine.given, Path):
            self._own = FollowedFile(engine.given, self._looked_up).current
        else:
            self._own = cache(partial(self._looked_up, engine.given))
        with suppress(NoClassesError):  # Bad classes or a mistyped --class-conf stop the server at its start.
            self._detector.settings(**engine.settings).rules(self._own()[0])

    async def respond(self, answer: Callable[[Call], Response], request: Request) -> Response:
        if self._queued >= MAX_QUEUE:
            message = f"{MAX_QUEUE} requests are waiting already. Try again in a moment."
            return JSONResponse({"success": False, "error": message}, 429, {"retry-after": "1"})
        self._queued += 1
        try:
            call = await _read(request)
            async with self._workers:
                if await request.is_disconnected():  # Frigate gives up early, and sends a newer frame.
                    raise ClientDisconnect
                return await run_in_threadpool(answer, call)
        except HTTPException as error:
            status, message = error.status_code, error.detail
        except NoClassesError:
            status, message = 400, "This server has no classes. Name some, as in ?classes=person,dog."
        except msgspec.ValidationError as error:
            status, message = 400, f"{error}. The fields are {', '.join(Options.__struct_fields__)}."
        except ValueError as error:
            status, message = 400, str(error)
        finally:
            self._queued -= 1
        return JSONResponse({"success": False, "error": message}, status)

    def detect(self, call: Call) -> Response:
        vocabulary, settings = self._wanted(call.fields)
        found = self._found(call.image, vocabulary, settings)
        line = record_of(Source(call.file_name, "", ""), None, None, found).as_json()
        return Response(f"{line}\n", media_type="application/json")

    def deepstack(self, call: Call) -> Response:
        fields = {name: value for name, value in call.fields.items() if name in Options.__struct_fields__}
        vocabulary, settings = self._wanted(fields)  # Camera programs send fields of their own too.
        labels, least = _labels_of(call.model, vocabulary), call.fields.get("min_confidence")
        least_score = _share(least or "0")
        found = self._found(call.image, vocabulary, settings)
        thresholds = self._detector.settings(**settings).rules(vocabulary).conf
        own = dict(zip(vocabulary.labels, np.broadcast_to(thresholds, len(vocabulary.labels)), strict=True))
        predictions: list[dict[str, Any]] = [
            {"label": tidy(row["name"]), "confidence": score}
            | dict(zip(("x_min", "y_min", "x_max", "y_max"), map(round, row["box"]), strict=True))
            for row in found.to_rows()
            if row["name"] in labels
            and (score := centred(row["confidence"], own[row["name"]])) >= least_score
        ]
        predictions.sort(key=lambda prediction: -prediction["confidence"])
        limit = FRIGATE_MAX_OBJECTS if least is None else None  # Frigate never sends that field.
        return JSONResponse({"success": True, "predictions": predictions[:limit]})

    def label_map(self, call: Call) -> Response:
        """List the labels as Frigate looks them up: in lower case, and a truck as a car."""
        labels = (tidy(label).lower() for label in self._wanted(call.fields)[0].labels)
        distinct = dict.fromkeys("car" if label == "truck" else label for label in labels)
        return PlainTextResponse("".join(f"{number} {label}\n" for number, label in enumerate(distinct)))

    def _wanted(self, fields: dict[str, str]) -> tuple[Vocabulary, dict[str, Any]]:
        asked = msgspec.to_builtins(msgspec.convert(fields, Options, strict=False))
        if (typed := asked.pop("classes", None)) is None:
            vocabulary, settings = self._own()
        else:
            vocabulary, settings = self._looked_up(_names(typed))
        return vocabulary, settings | asked

    def _looked_up(self, classes: Any) -> tuple[Vocabulary, dict[str, Any]]:
        settings = self._engine.settings
        vocabulary = self._detector.vocabulary(classes, self._engine.template, settings.get("imgsz"))
        # --class-conf may name a class that this request, or this version of the file, lacks.
        own = {
            name: conf for name, conf in settings.get("class_conf", {}).items() if name in vocabulary.labels
        }
        return vocabulary, settings | {"class_conf": own}

    def _found(self, image: bytes, vocabulary: Vocabulary, settings: dict[str, Any]) -> Detections:
        _check_picture(image)
        with self._engine.urgent():
            return self._detector.detect(image, vocabulary, **settings)


async def _read(request: Request) -> Call:
    pairs, image, file_name = request.query_params.multi_items(), b"", None
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        async with request.form(max_files=1, max_fields=32) as form:
            for name, value in form.multi_items():
                if isinstance(value, str) and name != "image":
                    pairs.append((name, value))
                elif not isinstance(value, str) and name == "image":
                    image, file_name = await value.read(), value.filename
    else:  # Whatever its type, since curl calls any body a URL-encoded form.
        image = await request.body()
    pairs = [(name, value) for name, value in pairs if name not in ("token", "api_key")]  # The guard's.
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("A field is given twice. Put classes between commas, as in classes=person,dog.")
    return Call(fields, image, file_name or "upload", request.path_params.get("model", ALL_CLASSES))


def _check_picture(image: bytes) -> None:
    if not image:
        raise ValueError("Send the picture's bytes, as the body or as a form's file named image.")
    header = header_of(io.BytesIO(image), "the image")
    if not header or header.format not in FORMATS:
        raise HTTPException(415, "This is not a JPEG, PNG, WebP, HEIC, AVIF, BMP or GIF picture.")
    if header.width * header.height > MAX_PIXELS:
        size = f"{header.width:,} x {header.height:,}"
        raise HTTPException(413, f"The picture has {size} pixels, and the limit is {MAX_PIXELS:,} in all.")


def _names(typed: str) -> list[str]:
    names = typed.strip().removesuffix(",").split(",")
    if len(names) > MAX_CLASSES or max(map(len, names)) > MAX_NAME_CHARACTERS:
        raise ValueError(
            f"A request has at most {MAX_CLASSES:,} classes, of {MAX_NAME_CHARACTERS} characters."
        )
    return [tidy(name) for name in names]


def _share(typed: str) -> float:
    with suppress(ValueError):
        if 0 <= float(typed) <= 1:
            return float(typed)
    raise ValueError(f"min_confidence is a number from 0 to 1, not {quoted([typed])}.")


def _labels_of(model: str, vocabulary: Vocabulary) -> set[str]:
    """Return the classes that a custom model's name lists, in any case."""
    if model == ALL_CLASSES:
        return set(vocabulary.labels)
    wanted = {name.lower() for name in _names(model)}
    if unknown := sorted(wanted - {tidy(label).lower() for label in vocabulary.labels}):
        raise HTTPException(404, f"{quoted(unknown)}: not among the classes. Name some, or {ALL_CLASSES!r}.")
    return {label for label in vocabulary.labels if tidy(label).lower() in wanted}


def centred(score: float, threshold: float) -> float:
    """Scale a score's odds so that its class's threshold becomes 0.5, where camera programs cut."""
    threshold = max(float(threshold), 1e-3)
    odds_for, odds_against = score * (1 - threshold), (1 - score) * threshold
    return round(odds_for / (odds_for + odds_against), 6)
