"""Eight agents take turns at a server that restarts halfway. `benchmarks.llama agents` runs this.

The conversations are scripted, so that both servers get the same prompts, whatever they answer.
"""

import random
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import httpx2
import openai
from llama_cpp import Llama

from benchmarks.measure import THREADS, report
from benchmarks.proxy import running
from tests.support import servers
from text_cache.cli.demo import SYSTEM

AGENTS, TURNS = 8, 4
PRODUCTS = ("lens", "tripod", "flash", "battery", "filter", "strap", "charger", "camera")
Messages = list[dict[str, str]]


def conversation(system: str, agent: int) -> Iterator[Messages]:
    """Each prompt adds the agent's last action and its result to the one before."""
    chance, product = random.Random(agent), PRODUCTS[agent]
    task = f"{product.title()} returns are late. Find the orders that can still be refunded, and list them."
    messages = [{"role": "system", "content": system}, {"role": "user", "content": task}]
    for _ in range(TURNS):
        yield messages
        order, days, price = chance.randrange(100, 1000), chance.randrange(10, 60), chance.randrange(10, 99)
        result = f"Order {order}: one {product}, ${price}, delivered {days} days ago, with a receipt."
        action = {"role": "assistant", "content": f"look_up(order={order})"}
        messages = [*messages, action, {"role": "user", "content": result}]


def replay(port: int, prompts: list[Messages]) -> Counter[str]:
    """Add up the seconds to each first token, and the tokens that the server reports."""
    url, totals = f"http://127.0.0.1:{port}/v1", Counter[str]()
    servers.wait_until(lambda: httpx2.get(f"{url}/models").is_success, 60)
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
        model, create = client.models.list().data[0].id, client.chat.completions.create
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        for messages in prompts:
            start, first = time.perf_counter(), None
            for chunk in create(model=model, messages=messages, max_tokens=2, temperature=0, **streaming):
                if first is None and any(c.delta.content or c.finish_reason for c in chunk.choices):
                    first = time.perf_counter() - start
            prompt, cached = chunk.usage.prompt_tokens, chunk.usage.prompt_tokens_details.cached_tokens
            totals.update(seconds=first, prompt=prompt, computed=prompt - cached)
    return totals


def beside_llama_server(program: Path, model: Path, cache: Path, length: int, flash: bool) -> None:
    """Both servers start empty, and each half of the replay is one life of a server."""
    vocabulary = Llama(str(model), vocab_only=True, verbose=False)
    system = vocabulary.detokenize(vocabulary.tokenize(SYSTEM.encode() * (length // 400 + 1))[:length])
    turns = zip(*(conversation(system.decode(), agent) for agent in range(AGENTS)), strict=True)
    prompts = [messages for turn in turns for messages in turn]
    command = Path(sys.executable).with_name("text-cache")
    threads = "--threads", THREADS, "--threads-batch", THREADS
    commands = {
        "llama-server": [program, "--offline", "--flash-attn", "on" if flash else "off", *threads],
        "ours": [command, "serve", "--cache", cache, "--context", 8192],
    }
    totals, middle = {side: Counter[str]() for side in commands}, len(prompts) // 2
    for name, half in ("before", prompts[:middle]), ("after", prompts[middle:]):
        spent = {}
        for side, arguments in commands.items():
            (port,) = servers.free_ports(1)
            with running(port, *arguments, "--model", model, "--host", "127.0.0.1", "--port", port):
                spent[side] = replay(port, half)
            totals[side].update(spent[side])
        title = f"agents' first tokens {name} the restart; llama-server"
        report(title, spent["llama-server"]["seconds"], spent["ours"]["seconds"])
    peer, ours = totals.values()
    report(f"all {len(prompts)} first tokens; llama-server", peer["seconds"], ours["seconds"])
    for figure in ("prompt", "computed"):
        report(f"{figure} tokens in all; llama-server", peer[figure], ours[figure], "{:,}".format)
