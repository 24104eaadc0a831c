"""`text-cache serve --model` beside `llama-server` alone: eight agents, four at a time, with one restart.

It needs `make llama`. The conversations are scripted, so both get the same prompts, whatever they answer.
"""

import argparse
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx2
import openai

from benchmarks.llama import FILES, written
from benchmarks.measure import THREADS, Figures, medians, report, workplace
from benchmarks.proxy import running
from tests.support import servers
from tests.support.gguf_files import write_tiny
from text_cache.cli.demo import SYSTEM
from text_cache.server.llama.process import find_llama_server

AGENTS, AT_ONCE, TURNS, CONTEXT = 8, 4, 4, 4096
ANSWER_TOKENS, DECODED_TOKENS, HIT_ROUNDS = 8, 32, 11
PRODUCTS = ("lens", "tripod", "flash", "battery", "filter", "strap", "charger", "camera")
PEER, OURS = "llama-server", "ours"
Messages = list[dict[str, str]]


def conversation(agent: int, is_tiny: bool) -> Iterator[Messages]:
    """Each prompt adds an action and its result. A tiny model takes a token a letter, so it gets less."""
    chance, product = random.Random(agent), PRODUCTS[agent]
    system = (SYSTEM * 9)[: 2_600 if is_tiny else 9_000]
    task = f"{product.title()} returns are late." + " Find the orders to refund." * (not is_tiny)
    messages = [{"role": "system", "content": system}, {"role": "user", "content": task}]
    for _ in range(TURNS):
        yield messages
        order, days, price = chance.randrange(100, 1000), chance.randrange(10, 60), chance.randrange(10, 99)
        result = f"Order {order}: one {product}, ${price}, delivered {days} days ago, with a receipt."
        action = {"role": "assistant", "content": f"look_up({order})"}
        messages = [*messages, action, {"role": "user", "content": f"{days} days." if is_tiny else result}]


@contextmanager
def started(side: str, model: Path) -> Iterator[openai.OpenAI]:
    """The peer has its defaults, with as much context for its four slots as ours have."""
    (port,) = servers.free_ports(1)
    common = ["--model", model, "--host", "127.0.0.1", "--port", port]
    ours = [Path(sys.executable).with_name("text-cache"), "serve", *common, "--context", CONTEXT, "--"]
    peer = [find_llama_server(), *common, "--ctx-size", AT_ONCE * CONTEXT]
    url = f"http://127.0.0.1:{port}/v1"
    with running(port, *(ours if side == OURS else peer), "--threads", THREADS):
        servers.wait_until(lambda: httpx2.get(f"{url}/models").is_success, 60)
        with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
            yield client


def ask(client: openai.OpenAI, messages: Messages, tokens: int = ANSWER_TOKENS) -> Figures:
    settings = {"max_tokens": tokens, "temperature": 0, "extra_body": {"ignore_eos": True}}
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    start, first = time.perf_counter(), None
    for chunk in client.chat.completions.create(model="m", messages=messages, **settings, **streaming):
        if first is None and any(choice.delta.content or choice.finish_reason for choice in chunk.choices):
            first = time.perf_counter()
    prompt, cached = chunk.usage.prompt_tokens, chunk.usage.prompt_tokens_details.cached_tokens
    step = (time.perf_counter() - first) / (tokens - 1)
    return {"first": first - start, "step": step, "prompt": prompt, "computed": prompt - cached}


def agents(model: Path, is_tiny: bool) -> None:
    """Both servers start empty, and each half of the requests is one life of a server."""
    turns = zip(*(conversation(agent, is_tiny) for agent in range(AGENTS)), strict=True)
    prompts = [messages for turn in turns for messages in turn]
    halves = {"before": prompts[: len(prompts) // 2], "after": prompts[len(prompts) // 2 :]}
    totals = {(side, half): Counter[str]() for side in (PEER, OURS) for half in (*halves, "all")}
    for half, its_prompts in halves.items():
        for side in (PEER, OURS):
            with started(side, model) as client, ThreadPoolExecutor(AT_ONCE) as pool:
                for figures in pool.map(partial(ask, client), its_prompts):
                    totals[side, half].update(figures)
                    totals[side, "all"].update(figures)
    print(f"{model.name}: {totals[OURS, 'all']['prompt']:,} prompt tokens in {len(prompts)} requests")
    for half, title in ("all", "in all"), ("after", "after the restart"):
        peer, ours = totals[PEER, half], totals[OURS, half]
        report(f"  prompt tokens computed {title}", peer["computed"], ours["computed"], "{:,}".format)
        if not is_tiny:
            report(f"  waits for first tokens {title}", peer["first"], ours["first"])


def resident_hit(model: Path) -> None:
    """Each server has the system prompt in a slot, and gets a short new question behind it."""
    system, _ = next(conversation(0, is_tiny=False))

    def hit(client: openai.OpenAI) -> Figures:
        question = {"role": "user", "content": f"Find order {random.randrange(100, 1000)}."}
        figures = ask(client, [system, question], DECODED_TOKENS)
        time.sleep(1.2 * (client is ours))  # Our save of the idle slot must not run into the peer's turn.
        return figures

    with started(PEER, model) as peer, started(OURS, model) as ours:
        figures = medians({PEER: partial(hit, peer), OURS: partial(hit, ours)}, HIT_ROUNDS)
    report("  a resident hit's first token", figures[PEER]["first"], figures[OURS]["first"])
    report("  a decoding step", figures[PEER]["step"], figures[OURS]["step"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, help="A folder that keeps SmolLM2's file between runs.")
    models = parser.parse_args().models
    models = models and models.absolute()
    if not find_llama_server():
        parser.error("There is no llama-server on the PATH. `make llama` builds one.")
    with workplace() as folder:
        for kind in ("llama", "sliding", "hybrid"):
            agents(write_tiny(folder / f"tiny-{kind}.gguf", kind), is_tiny=True)
        model = written((models or folder) / FILES["Q8_0"], "Q8_0")
        agents(model, is_tiny=False)
        resident_hit(model)


if __name__ == "__main__":
    main()
