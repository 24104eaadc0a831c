"""The labelling page's routes. They turn JSON into calls of a `Session`, and its results into JSON."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal

import anyio
import cv2
import msgspec
import numpy as np
from msgspec import Meta, Struct, field
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from cache_core import make_key
from cache_core.console import printable
from yoloe_cache.labelling.edits import NO_ID
from yoloe_cache.labelling.formats import FORMATS
from yoloe_cache.labelling.journal import FolderBusyError
from yoloe_cache.labelling.project import Project
from yoloe_cache.labelling.records import Detection, Record
from yoloe_cache.labelling.writers.page import css_colours, live_page
from yoloe_cache.labelling.writers.pictures import encoded
from yoloe_cache.media.changes import state_of
from yoloe_cache.media.pictures import Picture
from yoloe_cache.server.finds import Find, surest, teaching_most
from yoloe_cache.server.scanning import Photo
from yoloe_cache.server.session import Session, states
from yoloe_cache.vocabulary.names import tidy

POLL_SECONDS, POLL_STEP = 2, 0.05  # Ctrl+C waits for the longest poll.
SCREEN_SECONDS = 0.25  # That an answer waits for its pictures to be scanned.
DECODERS = 2  # Each may hold a photo at its full size.
STATES = "suggested", "accepted", "rejected"

Score = Annotated[float, Meta(ge=0, le=1)]
Corners = Annotated[list[float], Meta(min_length=4, max_length=4)]


class Box(Struct):
    name: str = field(name="class")
    box: Corners
    score: Score = 1.0
    state: str = "suggested"

    def detection(self) -> Detection:
        return Detection(self.name, NO_ID, self.score, self.box, is_judged=self.state == "accepted")


class Action(Struct):
    action: Literal["add", "accept", "reject", "delete", "move", "relabel", "finish", "reopen"]
    seen: list[Box] = []
    target: Box | None = None
    name: str = field(name="class", default="")
    box: list[float] = []


class ClassChange(Struct):
    name: str
    rename: str | None = None
    prompts: list[str] | None = None
    conf: Score | None = None


class ExportWish(Struct):
    formats: list[str]
    only_finished: bool = False


class Selection(Struct):
    limit: Annotated[int, Meta(ge=0, le=200)] = 24
    show: Literal["all", "unfinished", "finished"] = "all"
    name: str | None = field(name="class", default=None)
    ids: str = ""
    size: Annotated[int, Meta(ge=16, le=8192)] = 2048


def page_routes(session: Session) -> list[Route]:
    api, decoders = _Api(session), anyio.CapacityLimiter(DECODERS)
    headers = {"content-security-policy": "frame-ancestors 'none'", "referrer-policy": "no-referrer"}
    return [
        Route("/", lambda request: HTMLResponse(live_page(), headers=headers)),
        Route("/api/state", api.changed_state),
        Route("/api/ids", _threaded(api.ids)),
        Route("/api/pictures", _threaded(api.pictures)),
        Route("/api/pictures/{id}/image", _threaded(api.image, decoders)),
        Route("/api/pictures/{id}/edits", _threaded(api.edit), methods=["POST"]),
        Route("/api/undo", _threaded(api.undo), methods=["POST"]),
        Route("/api/redo", _threaded(api.undo), methods=["POST"]),
        Route("/api/next", _threaded(partial(api.finds, teaching_most))),
        Route("/api/finds", _threaded(partial(api.finds, surest))),
        Route("/api/classes", _threaded(api.change_classes), methods=["POST", "PATCH", "DELETE"]),
        Route("/api/classes.npz", _threaded(api.npz)),
        Route("/api/export", _threaded(api.export), methods=["POST"]),
    ]


def _threaded(
    handler: Callable[[Request, bytes], object], limiter: anyio.CapacityLimiter | None = None
) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        try:
            answer = await anyio.to_thread.run_sync(handler, request, await request.body(), limiter=limiter)
        except (ValueError, OSError, msgspec.DecodeError) as error:
            raise HTTPException(
                409 if isinstance(error, FolderBusyError) else 400, printable(str(error))
            ) from error
        if isinstance(answer, Response):
            return answer
        return Response(msgspec.json.encode(answer), 200, {"cache-control": "no-store"}, "application/json")

    return endpoint


class _Api:
    def __init__(self, session: Session) -> None:
        self._session, self._run = session, secrets.token_hex(8)

    async def changed_state(self, request: Request) -> Response:
        deadline = time.monotonic() + POLL_SECONDS
        while (known := request.query_params.get("after")) and time.monotonic() < deadline:
            await asyncio.sleep(POLL_STEP)  # First, so that a pass doesn't answer for every photo.
            if known != str(self._session.version):
                break
        return await _threaded(lambda *_: self._state())(request)

    def _state(self) -> dict[str, Any]:
        session, detector = self._session, self._session.engine.detector
        with session.lock:
            version, photos = session.version, session.photos.values()
            scored, counts = sum(map(session.scanner.is_ready, photos)), session.counts()
            undo, redo = session.undoable
            return {
                "run": self._run,
                "version": version,
                "title": printable(Path(session.given[0]).absolute().name),
                "model": printable(detector.identity.name),
                "total": len(photos),
                "scored": scored,
                "finished": sum(photo.is_finished for photo in photos),
                "failed": sum(bool(photo.scan and photo.scan.error) for photo in photos),
                "teaching": session.is_teaching,
                "classes": [
                    self._class(name) | {state: counts[name, state] for state in STATES}
                    for name in session.classes.by_name
                ],
                "formats": [
                    name for name, form in FORMATS.items() if detector.has_masks or not form.needs_masks
                ],
                "can_undo": bool(undo),
                "can_redo": bool(redo),
                "problem": session.problem and printable(session.problem),
                "export": session.export.status if session.export else None,
            }

    def _class(self, name: str) -> dict[str, Any]:
        session, entry = self._session, self._session.named(name)
        lesson = session.lesson(name)
        quality = None
        # What was measured at one threshold says nothing of another.
        if lesson and lesson.after.f1 is not None and entry.taught_conf in (None, session.conf):
            finished = [truth for truth in session.truths.values() if truth.is_complete_for(name)]
            objects = sum(box.name == name for truth in finished for box in truth.objects)
            quality = lesson.after._asdict() | {"objects": objects, "pictures": len(finished)}
        return css_colours(entry.id) | {
            "name": name,
            "id": entry.id,
            "prompts": [prompt for prompt in entry.prompts if isinstance(prompt, str)],
            "conf": session.thresholds[name],
            "taught": session.is_taught(name),
            "quality": quality,
        }

    def ids(self, request: Request, body: bytes) -> object:
        wanted = _selection(request)
        self._session.counts()
        return {"ids": [photo.id for photo in self._session.photos.values() if _is_shown(photo, wanted)]}

    def pictures(self, request: Request, body: bytes) -> object:
        photos = [self._photo(id_) for id_ in _selection(request).ids.split(",") if id_]
        self._session.scanner.show(photos, SCREEN_SECONDS)
        return {"pictures": [*map(self._picture, photos)]}

    def image(self, request: Request, body: bytes) -> Response:
        path, size = self._photo(request.path_params["id"]).source.path, _selection(request).size
        headers = {"etag": f'"{make_key(str(state_of(path)))}"', "cache-control": "private, no-cache"}
        if request.headers.get("if-none-match") == headers["etag"]:
            return Response(None, 304, headers)
        pixels = Picture(path).pixels
        sides = [max(round(side * min(size / max(pixels.shape[:2]), 1)), 1) for side in pixels.shape[1::-1]]
        pixels = np.asarray(cv2.resize(pixels, sides, interpolation=cv2.INTER_AREA), np.uint8)
        return Response(encoded(pixels, ".jpg", cv2.IMWRITE_JPEG_QUALITY, 85), 200, headers, "image/jpeg")

    def edit(self, request: Request, body: bytes) -> object:
        session, photo = self._session, self._photo(request.path_params["id"])
        wish = msgspec.json.decode(body, type=Action)
        seen = [box.detection() for box in wish.seen if box.state != "rejected"]
        target = wish.target and wish.target.detection()
        if target and target not in seen:  # A near miss, which was shown as a crop.
            seen.append(target)

        def act(project: Project, shown: Record) -> int:
            names = list(session.classes.by_name)
            match wish.action:
                case "add":
                    return project.add(shown, session.named(wish.name).name, wish.box)
                case "finish":
                    scanned = photo.scan.query.taught if photo.scan else None
                    if not (scanned and {box.name for box in seen} <= set(scanned.labels) == set(names)):
                        raise ValueError("The classes have changed. Look at this picture's boxes again.")
                    return project.finish(shown, names)
                case "reopen":
                    return project.reopen(shown, names)
            if not target:
                raise ValueError(f"To {wish.action} a box, give it as the target.")
            session.named(target.name)
            match wish.action:
                case "move":
                    return project.move(shown, target, wish.box)
                case "relabel":
                    return project.relabel(shown, target, session.named(wish.name).name)
            actions = {"accept": project.accept, "reject": project.reject, "delete": project.delete}
            return actions[wish.action](shown, target)

        return {"edit": session.edit(photo, seen, act), "picture": self._picture(photo)}

    def undo(self, request: Request, body: bytes) -> object:
        photo, edit_id = self._session.undo(redo=request.url.path.endswith("redo"))
        return {"edit": edit_id, "picture": self._picture(photo)}

    def finds(self, choose: Callable[..., list[Find]], request: Request, body: bytes) -> object:
        session, wanted = self._session, _selection(request)
        names = [session.named(wanted.name).name] if wanted.name else list(session.classes.by_name)
        return {"finds": [*map(_find, choose(session, names, wanted.limit))]}

    def change_classes(self, request: Request, body: bytes) -> object:
        wish = msgspec.json.decode(body, type=ClassChange)
        prompts = wish.prompts and [*map(tidy, wish.prompts)]
        if request.method == "POST":
            self._session.add_class(tidy(wish.name), prompts or [tidy(wish.name)])
        elif request.method == "PATCH":
            self._session.change_class(wish.name, wish.rename and tidy(wish.rename), prompts, wish.conf)
        else:
            self._session.remove_class(wish.name)
        return self._state()

    def npz(self, request: Request, body: bytes) -> Response:
        vocabulary, _ = self._session.settled()
        with TemporaryDirectory() as folder:
            file = self._session.engine.detector.save_prompt_embeddings(
                Path(folder, "taught.npz"), vocabulary
            )
            headers = {
                "content-disposition": f"attachment; filename={file.name}",
                "cache-control": "no-store",
            }
            return Response(file.read_bytes(), 200, headers, "application/octet-stream")

    def export(self, request: Request, body: bytes) -> object:
        wish = msgspec.json.decode(body, type=ExportWish)
        self._session.start_export(wish.formats, wish.only_finished)
        return self._state()

    def _photo(self, id_: str) -> Photo:
        if id_ not in self._session.photos:
            raise HTTPException(404, "The folder has no such picture.")
        return self._session.photos[id_]

    def _picture(self, photo: Photo) -> dict[str, Any]:
        with self._session.lock:
            is_ready, labels = self._session.scanner.is_ready(photo), self._session.labels(photo)
            return {
                "id": photo.id,
                "name": printable(photo.source.name),
                "width": labels.width,
                "height": labels.height,
                "finished": labels.is_corrected,
                "truncated": labels.is_truncated,
                "boxes": [Box(box.name, box.box, box.confidence, state) for box, state in states(labels)],
                "ready": is_ready,
                "error": photo.scan and photo.scan.error and printable(photo.scan.error),
                "edit": photo.edits[-1].id if photo.edits else 0,
            }


def _selection(request: Request) -> Selection:
    return msgspec.convert(dict(request.query_params), Selection, strict=False)


def _is_shown(photo: Photo, wanted: Selection) -> bool:
    if wanted.name and not (photo.counts[wanted.name, "suggested"] or photo.counts[wanted.name, "accepted"]):
        return False
    return wanted.show == "all" or photo.is_finished == (wanted.show == "finished")


def _find(find: Find) -> dict[str, Any]:
    photo, box = find
    height, width = photo.scan.found.image_shape if photo.scan else (0, 0)
    place = {"picture": photo.id, "name": printable(photo.source.name), "width": width, "height": height}
    return place | {"class": box.name, "box": box.box, "score": box.confidence}
