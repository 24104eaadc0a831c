import re
from pathlib import Path

import anthropic
import openai
import pytest

from text_cache.responses.eligibility import is_chat_request, why_not_replayable
from text_cache.responses.http.headers import is_credential, is_ignored

URL = "https://camera.example/latest.jpg"
DATA = "data:image/png;base64,AAAA"
FUNCTION = {"type": "function", "name": "web_search", "parameters": {"url": URL, "type": "mcp"}}


def chat(content="Hi", **fields):
    return {"model": "m", "messages": [{"role": "user", "content": content}]} | fields


def responses(*items, **fields):
    return {"model": "m", "input": list(items) or "Hi"} | fields


def wherever_a_part_fits(part):
    return [
        chat([{"type": "text", "text": "Look."}, part]),
        chat(system=[part]),
        chat([{"type": "tool_result", "content": [part]}]),
        chat([{"type": "document", "source": {"type": "content", "content": [part]}}]),
        responses({"role": "user", "content": [part]}),
        responses({"type": "function_call_output", "output": [part]}),
        responses({"type": "computer_call_output", "output": part}),
    ]


@pytest.mark.parametrize(
    ("tool", "reason"),
    [
        (FUNCTION, None),
        ({"name": "save", "input_schema": {}}, None),
        ({"type": "shell", "environment": {"type": "local"}}, None),
        ({"type": "tool_search", "execution": "client"}, None),
        *(({"type": kind}, None) for kind in ("custom", "apply_patch", "bash_20250124", "memory_20250818")),
        ({"type": "shell", "environment": {"type": "container_auto"}}, "provider tool"),
        ({"google_search": {}}, "provider tool"),
        *(
            ({"type": kind, "name": "n"}, "provider tool")
            for kind in ("mcp", "clock", "tool_search", "web_fetch_20250910", "bash_remote", "next_year")
        ),
    ],
)
def test_only_tools_that_the_client_runs_are_replayed(tool, reason):
    for request in (
        chat(tools=[FUNCTION, tool]),
        chat(extra_body={"tools": [tool]}),
        responses(tools=[{"type": "namespace", "tools": [tool]}]),
        responses({"type": "additional_tools", "role": "developer", "tools": [tool]}),
        responses({"type": "tool_search_output", "tools": [tool]}),
    ):
        assert why_not_replayable(request) == reason


@pytest.mark.parametrize(
    "part",
    [
        {"type": "text", "text": URL},
        {"type": "image_url", "image_url": {"url": DATA, "detail": "low"}},
        {"type": "input_image", "image_url": DATA, "file_id": None},
        {"type": "file", "file": {"file_data": DATA, "filename": "a.pdf"}},
        {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}},
        {"type": "image", "source": {"type": "base64", "data": "AAAA"}},
        {"type": "document", "title": URL, "source": {"type": "text", "data": URL}},
        {"type": "search_result", "source": URL, "content": [{"type": "text", "text": "Found."}]},
        {"type": "thinking", "thinking": "Hm.", "signature": "s"},
        {"type": "reasoning", "id": "rs_1", "summary": []},
        {"type": "tool_use", "id": "t", "input": {"type": "image_url", "url": URL}},
    ],
)
def test_content_in_the_body_is_replayed(part):
    assert set(map(why_not_replayable, wherever_a_part_fits(part))) == {None}


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": URL}},
        {"type": "image_url", "image_url": "/srv/latest.jpg"},
        {"type": "video_url", "video_url": {"url": "s3://bucket/clip"}},
        {"type": "input_image", "file_id": "file-1"},
        {"type": "input_file", "file_url": URL},
        {"type": "file", "file": {"file_data": URL}},
        {"type": "input_audio", "input_audio": {"data": URL}},
        {"type": "document", "source": {"type": "url", "url": URL}},
        {"type": "image", "source": {"type": "file", "file_id": "file_1"}},
        {"image": URL},
    ],
)
def test_content_by_address_is_not_replayed(part):
    assert set(map(why_not_replayable, wherever_a_part_fits(part))) == {"content by address"}


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (chat(web_search_options={}), "provider tool"),
        *((chat(**{name: [{}]}), "provider tool") for name in ("data_sources", "mcp_servers", "plugins")),
        *((chat(**{name: True}), "provider tool") for name in ("enable_search", "webSearch")),
        *(
            (chat(model=name), "provider tool")
            for name in ("gpt-4o-search-preview", "a/b:online", "sonar", "groq/compound", "o3-deep-research")
        ),
        (chat(models=["a", "b:online"]), "provider tool"),
        *(
            (responses(**{name: "id"}), "provider state")
            for name in ("conversation", "container", "thread", "previous_response_id", "background")
        ),
        ({"prompt": {"id": "pmpt_1"}}, "provider state"),
        (responses({"type": "item_reference", "id": "msg_1"}), "provider state"),
        (responses({"id": "msg_1"}), "provider state"),
        (chat(messages=[{"role": "assistant", "audio": {"id": "audio_1"}}]), "provider state"),
        (chat(extra_body={"google": {"cached_content": "c"}}), "provider state"),
        (chat(store=True), "stored by the provider"),
        (chat(extra_body={"store": True}), "stored by the provider"),
        (responses(prompt_cache_options={"prewarm": True}), "prewarm"),
        (responses("a", "b", late_chunking=True), "late chunking"),
        (responses({"type": "mcp_approval_response", "approve": True}), "unknown content"),
        (chat([{"type": "hologram"}]), "unknown content"),
        (chat(next_year={"on": True}), "unknown field"),
    ],
)
def test_each_refusal_has_its_reason(body, reason):
    assert why_not_replayable(body) == reason


@pytest.mark.parametrize(
    "body",
    [
        chat(URL, store=False, tools=[], plugins=[], enable_search=False, web_search_options=None),
        chat(top_k=4, use_beam_search=True, stop_token_ids=[1], chat_template_kwargs={"a": 1}, novel="x"),
        chat(model="nousresearch/hermes-3", provider={"order": ["a"]}, user=URL),
        chat(messages=[{"role": "assistant", "content": None, "audio": None, "tool_calls": [{"id": "c"}]}]),
        responses(store=True, instructions=URL, include=["reasoning.encrypted_content"]),
        responses(URL, [1, 2], {"text": URL}, dimensions=8),
    ],
)
def test_ordinary_requests_are_replayed(body):
    assert is_chat_request(body)
    assert why_not_replayable(body) is None


@pytest.mark.parametrize(
    "own",
    [
        {"input": "Balance?", "session": {"id": 1}},
        {"messages": ["Hi"], "store": 7},
        {"model": "m", "url": URL},
    ],
)
def test_a_dict_of_the_callers_own_is_not_judged(own):
    assert not is_chat_request(own)
    assert why_not_replayable(own) is None


def test_malformed_bodies_get_a_reason():
    deep = []
    for _ in range(5000):
        deep = [deep]
    for odd in (deep, {"type": ["text"]}, {"type": "image", "source": 1}, {1: 2}, object()):
        assert why_not_replayable(chat([odd]))
        assert why_not_replayable(chat(tools=[odd]))


@pytest.mark.parametrize("sdk", [openai, anthropic])
def test_the_headers_that_an_sdk_adds_are_ignored(sdk):
    source = "".join(path.read_text("utf-8") for path in Path(sdk.__file__).parent.glob("_*.py"))
    names = set(re.findall(r'"(x-stainless-[a-z-]+)"', source.lower()))
    assert names
    assert set(filter(is_ignored, names)) == names


@pytest.mark.parametrize("name", ["newrelic", "x-b3-traceid", "sec-fetch-mode", "x-amz-date", "sw8"])
def test_tracing_and_transport_are_ignored(name):
    assert is_ignored(name)
    assert not is_credential(name)


@pytest.mark.parametrize(
    "name", ["origin-user-id", "x-forwarded-user", "x-stainless-tenant", "cookie-jar", "openai-project"]
)
def test_a_name_matches_only_whole(name):
    assert not is_ignored(name)
    assert not is_credential(name)


@pytest.mark.parametrize("name", ["authorization", "x-api-key", "api-key", "x-amz-security-token"])
def test_a_credential_is_never_ignored(name):
    assert is_credential(name)
    assert not is_ignored(name)
