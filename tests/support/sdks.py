"""Asking the mock provider through the real SDKs."""

import asyncio
import inspect
import json
import sys

import anthropic
import openai
import pytest

from tests.support.providers import MARKERS, blocks_of

SECRET = "sk-not-to-be-stored"
HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {"for": {"type": "string"}}}
LONG = "Work with care. " * 400
REQUESTS = {
    "chat": {
        "model": "gpt-5.6-sol",
        "messages": HELLO,
        "tools": [{"type": "function", "function": {"name": "look"}}],
    },
    "responses": {"model": "gpt-5.6-sol", "input": HELLO, "tools": [{"type": "function", "name": "look"}]},
    "messages": {
        "model": "claude-sonnet-5",
        "max_tokens": 9,
        "messages": HELLO,
        "tools": [{"name": "look", "input_schema": SCHEMA}],
    },
}
every_api = pytest.mark.parametrize("api", REQUESTS)
both_ways = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])


def client_of(server, api, is_async=False, **options):
    kinds = (
        (anthropic.Anthropic, anthropic.AsyncAnthropic)
        if api == "messages"
        else (openai.OpenAI, openai.AsyncOpenAI)
    )
    return kinds[is_async](**({"api_key": SECRET, "base_url": server.url, "max_retries": 0} | options))


def resource(client, api):
    return client.chat.completions if api == "chat" else getattr(client, api)


async def ask_async(client, api, **options):
    answer = await resource(client, api).create(**(REQUESTS[api] | options))
    return [event async for event in answer] if options.get("stream") else answer


def ask(client, api, **options):
    if inspect.iscoroutinefunction(client.close):
        return asyncio.run(ask_async(client, api, **options))
    answer = resource(client, api).create(**(REQUESTS[api] | options))
    return list(answer) if options.get("stream") else answer


def marked(request):
    return [
        (role, block[name].get("ttl"))
        for role, block in blocks_of(request)
        for name in MARKERS
        if name in block
    ]


def offline_openai(answer, **options):
    """A client for OpenAI's own address, which sends nothing: `answer` is given each body."""
    http = sys.modules[openai.DefaultHttpxClient.__mro__[1].__module__.partition(".")[0]]
    transport = http.MockTransport(lambda sent: http.Response(200, json=answer(json.loads(sent.content))))
    options = {"api_key": SECRET, "base_url": "https://api.openai.com/v1", "max_retries": 0} | options
    return openai.OpenAI(http_client=http.Client(transport=transport), **options)
