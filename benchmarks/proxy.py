"""`text-cache serve` beside LiteLLM's proxy with its cache on, before the same server on loopback.

LiteLLM needs an environment of its own:

    python -m venv /tmp/litellm && /tmp/litellm/bin/pip install "litellm[proxy]"
    LITELLM=/tmp/litellm/bin/litellm python -m benchmarks.proxy
"""

import asyncio
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx2
import uvicorn

from benchmarks.measure import Figures, medians, report, workplace
from tests.support import servers
from tests.support.providers import chat_answer
from tests.support.proxies import proxy

KEY = "sk-only-for-this-benchmark"
CONNECTIONS = 32
numbers = itertools.count()


async def upstream(scope, receive, send) -> None:
    """Answers at once, with a number that tells a replay from a new answer."""
    request = json.loads((await receive())["body"])
    body = json.dumps(chat_answer(request, f"#{next(numbers)}#" + " word" * 200, 1000, 0, 0)[0]).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


@contextmanager
def running(port: int, *command: object, **variables: str) -> Iterator[int]:
    def answers() -> bool:
        with suppress(httpx2.TransportError):
            return httpx2.post(f"http://127.0.0.1:{port}/", json={"model": "m"}) is not None
        return False

    with (
        Path(f"{port}.log").open("w") as log,
        subprocess.Popen(
            list(map(str, command)), stdout=log, stderr=log, env=os.environ | variables
        ) as child,
    ):
        try:
            servers.wait_until(lambda: time.sleep(0.2) or answers(), 180)
            yield port
        finally:
            child.terminate()


def litellm(upstream_url: str, cache: dict[str, object]):
    """One worker, as ours is, in production mode, and logging only errors."""
    (port,) = servers.free_ports(1)
    model = {"model": "openai/gpt-4o", "api_base": f"{upstream_url}/v1", "api_key": KEY}
    settings = {
        "model_list": [{"model_name": "gpt-4o", "litellm_params": model}],
        "litellm_settings": {"cache": True, "cache_params": cache, "telemetry": False},
        "general_settings": {"master_key": KEY},
    }
    Path("litellm.yaml").write_text(json.dumps(settings))
    options = ["--config", "litellm.yaml", "--host", "127.0.0.1", "--port", port]
    offline = (
        "MODEL_COST_MAP",
        "ANTHROPIC_BETA_HEADERS",
        "AUTOROUTER_PRESETS",
        "BLOG_POSTS",
        "POLICY_TEMPLATES",
    )
    variables = {f"LITELLM_LOCAL_{name}": "True" for name in offline}
    variables |= {"LITELLM_LOG": "ERROR", "LITELLM_MODE": "PRODUCTION"}
    return running(port, os.environ["LITELLM"], *options, **variables)


async def ask(
    port: int, question: Callable[[], str], goes_on: Callable[[int], bool]
) -> list[tuple[float, bytes]]:
    """Each request's time and answer number, on one connection. An SDK's own time would hide the proxies'."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    results = []
    while goes_on(len(results)):
        turns = [{"role": "system", "content": "Be brief. " * 400}, {"role": "user", "content": question()}]
        body = json.dumps({"model": "gpt-4o", "messages": turns})
        head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: 127.0.0.1\r\nauthorization: Bearer {KEY}\r\n"
        start = time.perf_counter()
        writer.write(
            f"{head}content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
        )
        headers = await reader.readuntil(b"\r\n\r\n")
        answer = await reader.readexactly(int(headers.lower().split(b"content-length:")[1].split()[0]))
        assert headers.startswith(b"HTTP/1.1 200"), answer
        results.append((time.perf_counter() - start, answer.split(b"#")[1]))
    writer.close()
    return results


async def measure(port: int, is_proxy: bool) -> Figures:
    misses = await ask(port, lambda: f"Question {next(numbers)}", lambda count: count < 100)
    assert len({number for _, number in misses}) == len(misses)
    figures = {"miss": statistics.median(seconds for seconds, _ in misses)}
    if not is_proxy:
        return figures
    questions = [f"Question {next(numbers)}" for _ in range(CONNECTIONS)]
    stored = await ask(port, iter(questions).__next__, lambda count: count < CONNECTIONS)
    await asyncio.sleep(0.5)  # LiteLLM stores after it has answered.
    hits = await ask(port, itertools.cycle(questions).__next__, lambda count: count < 200)
    start = time.perf_counter()
    crowd = await asyncio.gather(
        *(ask(port, partial(str, one), lambda _: time.perf_counter() < start + 2) for one in questions)
    )
    rate = sum(map(len, crowd)) / (time.perf_counter() - start)
    assert {number for _, number in itertools.chain(hits, *crowd)} == {number for _, number in stored}
    return figures | {"hit": statistics.median(seconds for seconds, _ in hits), "hits a second": rate}


def compare(title: str, direct: int, our_cache: str, their_cache: dict[str, object]) -> None:
    url = f"http://127.0.0.1:{direct}"
    with litellm(url, their_cache) as peer, proxy(url, "--cache", our_cache) as front:
        ports = {"direct": direct, "peer": peer, "ours": int(front.url.rpartition(":")[2])}
        turns = {
            name: lambda port=port: asyncio.run(measure(port, port != direct)) for name, port in ports.items()
        }
        alone, theirs, ours = medians(turns, 5).values()
    print(title)
    report("A hit", theirs["hit"], ours["hit"])
    report("Time added to a miss", theirs["miss"] - alone["miss"], ours["miss"] - alone["miss"])
    rates = theirs["hits a second"], ours["hits a second"]
    report(f"Hits a second on {CONNECTIONS} connections", *rates, "{:,.0f}".format)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        uvicorn.run(
            upstream, port=int(sys.argv[1]), lifespan="off", log_level="error", timeout_keep_alive=600
        )
    elif "LITELLM" not in os.environ:
        sys.exit(__doc__)
    else:
        (port,) = servers.free_ports(1)
        with (
            workplace(),
            servers.server() as redis,
            running(port, sys.executable, "-m", "benchmarks.proxy", port),
        ):
            compare("Ours with a folder, LiteLLM with its memory", port, "cache", {"type": "local"})
            compare(
                "Both with Redis", port, redis.url, {"type": "redis", "host": "127.0.0.1", "port": redis.port}
            )
