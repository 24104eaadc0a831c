"""Writes a key's own entry with a long text: `python -m tests.formats.write_long_response_fixture FOLDER`."""

import sys

import httpx2

from text_cache import ResponseCache

URL = "http://127.0.0.1/v1/chat/completions"
LONG = "Work with care. " * 50
ANSWER = {"id": "chat", "choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]}


def client_of(responses, key):
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, json=ANSWER))
    return responses.http_client(httpx2.Client(transport=transport, headers={"api-key": key}))


def asking(day, **settings):
    return {"model": "m", "messages": [{"role": "user", "content": LONG + day}], **settings}


if __name__ == "__main__":
    client_of(ResponseCache(sys.argv[1], ttl=None), "ann").post(URL, json=asking("Monday"))
