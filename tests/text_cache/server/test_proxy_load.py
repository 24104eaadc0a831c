"""Many streams at once, with the proxy, its upstream and its clients on one event loop."""

import asyncio
import json
import os
import re
import socket
from contextlib import suppress

import psutil
import pytest
import uvicorn

from cache_core.serving import Access, allow_many_connections
from text_cache import ResponseCache
from text_cache.server.proxy import checked_upstream, proxy_app

STREAMS = 500
QUESTIONS = 300  # So that some clients ask the same.


def events_for(question):
    deltas = [{"delta": {"content": f"{question}.{part}"}} for part in range(4)]
    choices = [*deltas, {"delta": {}, "finish_reason": "stop"}]
    data = [*(json.dumps({"choices": [choice]}) for choice in choices), "[DONE]"]
    return [f"data: {one}\n\n".encode() for one in data]


class Upstream:
    """Each stream stops after its first event until `may_go_on`. While `is_dying`, a third are cut there."""

    def __init__(self):
        self.may_go_on, self.is_dying, self.asked = asyncio.Event(), True, set()

    async def serve(self, reader, writer):
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            length = re.search(rb"content-length: (\d+)", (await reader.readuntil(b"\r\n\r\n")).lower())[1]
            question = json.loads(await reader.readexactly(int(length)))["input"]
            self.asked.add(question)
            writer.write(b"HTTP/1.1 200 OK\r\nconnection: close\r\ntransfer-encoding: chunked\r\n\r\n")
            for event in [*events_for(question), b""]:
                writer.write(b"%x\r\n%s\r\n" % (len(event), event))
                await writer.drain()
                await self.may_go_on.wait()
                if self.is_dying and question % 3 == 0:
                    break
        writer.close()


async def ask(port, question, limit=None, has_begun=lambda: None):
    """The events, and whether the response was complete. The client hangs up after `limit` events."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    body = json.dumps({"input": question, "stream": True}).encode()
    head = (
        b"POST /chat/completions HTTP/1.1\r\nhost: proxy\r\nconnection: close\r\ncontent-length: %d\r\n\r\n"
    )
    writer.write(head % len(body) + body)
    received = b""
    while received.count(b"data:") != limit and (line := await reader.readline()):
        if line.startswith(b"data:") and b"data:" not in received:
            has_begun()
        received += line
    writer.close()
    is_complete = received.endswith(b"\r\n0\r\n\r\n") or b"content-length" in received
    return re.findall(rb"data: .*\n\n", received), is_complete


def open_connections():
    return {(one.laddr, one.raddr) for one in psutil.net_connections() if one.pid == os.getpid()}


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.02)


async def storm(responses):
    upstream, begun = Upstream(), []
    listening = await asyncio.start_server(upstream.serve, "127.0.0.1", 0, backlog=STREAMS)
    url = checked_upstream(f"http://127.0.0.1:{listening.sockets[0].getsockname()[1]}")
    server = uvicorn.Server(uvicorn.Config(proxy_app(responses, url, Access("proxy", 999)), log_config=None))
    listener = socket.create_server(("127.0.0.1", 0))
    port, serving = listener.getsockname()[1], asyncio.create_task(server.serve([listener]))
    await until(lambda: server.started)
    tasks, connections = asyncio.all_tasks(), open_connections()

    def is_idle():
        """Connections of earlier tests may close meanwhile."""
        return asyncio.all_tasks() == tasks and open_connections() <= connections

    limits = [(None, None, None, 0, 1, 2, 5)[number % 7] for number in range(STREAMS)]
    asking = [
        asyncio.create_task(ask(port, number % QUESTIONS, limit, lambda: begun.append(1)))
        for number, limit in enumerate(limits)
    ]
    await until(lambda: len(begun) == STREAMS - limits.count(0))  # All are live before any has ended.
    upstream.may_go_on.set()
    for number, (events, is_complete) in enumerate(await asyncio.gather(*asking)):
        whole, was_cut = events_for(number % QUESTIONS), number % QUESTIONS % 3 == 0
        assert events == whole[: len(events)]
        if limits[number] is None:
            assert (is_complete, len(events)) == ((False, 1) if was_cut else (True, len(whole)))
    await until(is_idle)

    upstream.is_dying, upstream.asked = False, set()
    answers = await asyncio.gather(*(ask(port, question) for question in range(QUESTIONS)))
    assert answers == [(events_for(question), True) for question in range(QUESTIONS)]
    read_to_the_end = {n % QUESTIONS for n, limit in enumerate(limits) if limit in (None, 5) and n % 3}
    assert upstream.asked >= set(range(0, QUESTIONS, 3)) and not upstream.asked & read_to_the_end
    await until(is_idle)
    server.should_exit = True
    await serving
    listening.close()


@pytest.mark.slow
def test_hang_ups_and_a_dying_upstream_give_no_wrong_answer_and_leave_nothing_behind():
    allow_many_connections()
    asyncio.run(storm(ResponseCache()))
