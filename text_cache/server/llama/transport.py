"""llama-server as an HTTP transport that pins each request to a slot with its prefix."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Callable

import httpx2
from anyio.to_thread import run_sync

from text_cache.local.usage import Usage, count_bypass, count_reuse
from text_cache.server.app import SALT
from text_cache.server.errors import ApiError
from text_cache.server.llama.process import ADDRESS, NO_IDLE_CONNECTIONS, STOPPED
from text_cache.server.llama.prompts import AS_CHAT, checked_body, prompt_of
from text_cache.server.llama.reuse import Reuse
from text_cache.server.llama.slots import LONG_PREFIX, Slots

# Its other paths would show or change the slots of other callers.
SLOTLESS = ("GET /v1/models", "POST /v1/messages/count_tokens", "POST /v1/responses/input_tokens")
# A request that its client gave up may still be on its way to its slot, which must not change hands yet.
ABANDONED_SECONDS = 2
CANT_PIN = (
    "This build of llama-server can't keep callers apart in the Messages API. "
    "Use a newer build, or start text-cache with `-- --parallel 1`."
)
FIGURE = re.compile(
    rb'"(cache_n|prompt_n|predicted_n|prompt_ms|cached_tokens|\w*(?:in|out)put_tokens)":(\d+)'
)

Figures = dict[str, int]
OnAnswer = Callable[[Usage, float], object]  # Gets about how many seconds were saved, too.


class LlamaTransport(httpx2.AsyncBaseTransport):
    def __init__(self, reuse: Reuse, max_queue: int, explain: bool, on_answer: OnAnswer) -> None:
        self._reuse, self._server, self._slots = reuse, reuse.server, Slots(reuse, max_queue)
        self._explain, self._on_answer = explain, on_answer
        self._http = httpx2.AsyncHTTPTransport(
            uds=self._server.socket, limits=NO_IDLE_CONNECTIONS, verify=False
        )

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        asked = f"{request.method} {request.url.path}"
        try:
            if request.method == "POST" and request.url.path in AS_CHAT:
                return await self._answer(request)
            if asked not in SLOTLESS:
                served = ", ".join([*(f"POST {path}" for path in AS_CHAT), *SLOTLESS])
                raise ApiError(404, f"This server has {served}, not {asked[:200]}.", code="unknown_url")
            body = await run_sync(checked_body, self._server, request.content) if request.content else None
            status, reply = 200, await run_sync(self._server.call, request.url.path, body)
        except ApiError as error:
            status, reply = error.status, error.body
        built = httpx2.Response(status, json=reply)
        return httpx2.Response(status, headers=built.headers, stream=httpx2.ByteStream(built.content))

    async def aclose(self) -> None:
        await self._slots.save_all()
        await self._http.aclose()

    async def _answer(self, request: httpx2.Request) -> httpx2.Response:
        path, root = request.url.path, self._reuse.root(request.extensions[SALT])
        if path == "/v1/messages" and not self._reuse.can_pin_messages:
            raise ApiError(400, CANT_PIN, code="unsupported_build")
        body = await run_sync(checked_body, self._server, request.content)
        prompt = await run_sync(prompt_of, self._server, root, path, body)
        divergence = None
        if self._explain:
            await self._slots.save_all()
            divergence = await run_sync(self._reuse.divergence, prompt)
        slot, stored = await self._slots.take(prompt)
        pinned = httpx2.Request("POST", ADDRESS + path, json=body | {"id_slot": slot.number})
        try:
            response = await self._http.handle_async_request(pinned)
        except BaseException as error:
            asyncio.get_running_loop().call_later(ABANDONED_SECONDS, self._slots.release, slot, None)
            if isinstance(error, httpx2.TransportError):
                raise ApiError(503, STOPPED) from error
            raise

        def finish(figures: Figures) -> None:
            # Each API has its own names, and a stream of chat has only the timings.
            cached = figures.get("cache_n", figures.get("cached_tokens", 0))
            computed = figures.get("prompt_n", figures.get("input_tokens", 0) - cached)
            cached = figures.get("cache_read_input_tokens", cached)
            answer = figures.get("predicted_n", figures.get("output_tokens", 0))
            length = max(cached + computed + answer, len(prompt.tokens))
            self._slots.release(slot, length if response.is_success else None)
            if computed >= LONG_PREFIX and "prompt_ms" in figures:
                self._reuse.seconds_per_token = figures["prompt_ms"] / computed / 1000
            if computed:
                self._report(Usage(cached, computed, divergence), stored.path.from_store)

        headers = {"content-type": response.headers["content-type"], "x-accel-buffering": "no"}
        return httpx2.Response(response.status_code, headers=headers, stream=_Answer(response, finish))

    def _report(self, usage: Usage, from_store: bool) -> None:
        cache, hit = self._reuse.cache, usage.cached_tokens > 0
        if hit or self._reuse.layout:
            count_reuse(cache, usage, hits=int(hit), hot_hits=int(hit and not from_store))
        else:
            count_bypass(cache, "llama-server failed the self-check", usage.computed_tokens)
        self._on_answer(usage, usage.cached_tokens * self._reuse.seconds_per_token)


class _Answer(httpx2.AsyncByteStream):
    """Passes an answer on unchanged, and notes the counts of tokens in it."""

    def __init__(self, response: httpx2.Response, finish: Callable[[Figures], None]) -> None:
        self._response, self._finish = response, finish
        self._figures: Figures = {}
        self._is_closed = False

    async def __aiter__(self) -> AsyncIterator[bytes]:
        seen = b""
        try:
            async for chunk in self._response.aiter_raw():
                seen = seen[-64:] + chunk  # A chunk may end inside a figure.
                self._figures |= {name.decode(): int(value) for name, value in FIGURE.findall(seen)}
                yield chunk
        except httpx2.TransportError:
            yield b"\n\nevent: error\ndata: " + json.dumps(ApiError(503, STOPPED).body).encode() + b"\n\n"

    async def aclose(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._finish(self._figures)
        await self._response.aclose()
