"""The application: the page's routes and the detection API, behind the guard."""

from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from cache_core import Cache
from cache_core.serving import Access, Guard
from yoloe_cache.server.detection import detection_routes
from yoloe_cache.server.engine import Engine
from yoloe_cache.server.page import page_routes
from yoloe_cache.server.session import Session


def create_app(engine: Engine, session: Session | None, access: Access) -> Guard:
    routes = [*detection_routes(engine), *(page_routes(session) if session else ())]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _on_error})
    caches: dict[str, Cache[Any]] = {"embeddings": engine.detector.cache}
    if engine.detector.image_cache:
        caches["images"] = engine.detector.image_cache
    return Guard(app, access, caches, _refusal, has_page=True, token_field="api_key")


def _refusal(status: int, message: str) -> Response:
    return JSONResponse({"success": False, "error": message}, status)


async def _on_error(request: object, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return _refusal(error.status_code, error.detail)
