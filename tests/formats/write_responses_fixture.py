"""Writes the entries of a wrapped client: `python -m tests.formats.write_responses_fixture FOLDER`."""

import sys

from tests.support.providers import chat_answer
from tests.support.sdks import HELLO, offline_openai
from text_cache import ResponseCache

REQUEST = {"model": "m", "messages": HELLO, "temperature": 0.0, "stream": False}

if __name__ == "__main__":
    responses = ResponseCache(sys.argv[1], ttl=None)
    client = offline_openai(lambda body: chat_answer(body, "Wrapped", 9, 0, 0)[0])
    responses.wrap(client, salt="tenant").chat.completions.create(**REQUEST)
    responses.put(REQUEST, "Put")
