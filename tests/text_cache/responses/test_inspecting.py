"""Listing, showing, erasing and explaining stored responses, and what they saved."""

import json
import socket

import pytest
from click.testing import CliRunner

from tests.support.questions import asking
from tests.support.sdks import HELLO, SECRET, ask, client_of
from text_cache import Prices, ResponseCache
from text_cache.cli import main

USAGE = {"usage": {"prompt_tokens": 1_000_000, "completion_tokens": 100_000}}


def run(*arguments, status=0):
    done = CliRunner().invoke(main, ["responses", *arguments], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.output


@pytest.fixture(params=["folder", "redis"])
def filled(request, server, advance, monkeypatch):
    if request.param == "redis":
        monkeypatch.setenv("PROMPT_CACHE_URL", request.getfixturevalue("redis_server").url)
    responses = ResponseCache()
    responses.put(asking("Old") | {"model": "a"}, "1", salt="ann", tags=["faq"])
    advance(7200)
    responses.put(asking("New") | {"model": "b"}, "2", salt="bo")
    ask(responses.wrap(client_of(server, "chat"), salt="ann", tags="web"), "chat")
    headers = {"x-cache-salt": "bo", "x-cache-tags": "web, faq"}
    ask(responses.wrap(client_of(server, "messages")), "messages", extra_headers=headers)
    return responses


@pytest.mark.slow
@pytest.mark.parametrize(
    ("conditions", "left"),
    [
        (["--salt", "ann"], ["claude-sonnet-5", "b"]),
        (["--salt", "bo"], ["gpt-5.6-sol", "a"]),
        (["--tag", "faq"], ["gpt-5.6-sol", "b"]),
        (["--model", "b"], ["claude-sonnet-5", "gpt-5.6-sol", "a"]),
        (["--older-than", "1h"], ["claude-sonnet-5", "gpt-5.6-sol", "b"]),
        (["--tag", "web", "--salt", "ann"], ["claude-sonnet-5", "b", "a"]),
    ],
)
def test_erase_takes_what_list_shows(filled, conditions, left):
    listed = run("list", *conditions).splitlines()
    assert run("erase", *conditions).startswith(f"Erased {4 - len(left)} ") and len(listed) == 4 - len(left)
    assert [entry.model for entry in filled.list()] == left


def test_show_and_erase_take_the_start_of_a_key(filled):
    key, *_, question = run("list", "--model", "a").split()
    shown = json.loads(run("show", key))
    assert (question, shown["response"], shown["tags"]) == ("Old", "1", ["faq"])
    assert json.loads(run("list", "--json", "--model", "a"))["key"] == shown["key"]
    run("erase", key)
    assert "No stored response has the key" in run("show", key, status=1)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["erase"], 1, "Say what to erase"),
        (["erase", "--older-than", "soon"], 2, "such as 90s"),
        (["list", "--cache", "memory://"], 1, "ends with its process"),
        (["savings", "--price", "m=5"], 2, "INPUT,OUTPUT"),
        (["savings", "--price", "other=5,30"], 1, "'m' has no price"),
    ],
)
def test_mistakes_are_named_and_lose_nothing(responses, arguments, status, cause):
    responses.put({"model": "m"}, USAGE)
    responses.cache.flush()
    assert cause in run(*arguments, status=status)
    assert len(responses.list()) == 1


def test_users_text_stays_text_in_a_terminal(responses):
    text = "\x1b[2J\x9b\u65b9\nnext"
    responses.put(asking(text) | {"model": text}, text, tags=text)
    responses.put(asking("Other"), "a")
    listed, shown = run("list"), run("show", responses.list(tag=text)[0].key)
    assert len(listed.splitlines()) == 2 and json.loads(shown)["response"] == text
    assert not {"\x1b", "\x9b"} & set(listed + shown + run("explain")) and "\u65b9" in shown


def test_of_a_request_only_an_excerpt_is_stored(tmp_path):
    responses = ResponseCache(tmp_path / "store", excerpt=5)
    tools = [{"type": "mcp", "headers": {"x": SECRET}, "authorization": SECRET}]
    responses.put(asking("Hello, my-private-name") | {"tools": tools}, "a", salt="my-private-salt")
    assert responses.list()[0].request["messages"][-1]["content"].startswith("Hello… #")
    stored = b"".join(file.read_bytes() for file in (tmp_path / "store").rglob("*") if file.is_file())
    assert b"Hello" in stored and b"my-private" not in stored and SECRET[:5].encode() not in stored


def test_a_data_sources_key_and_a_signed_address_are_not_stored(responses):
    source = {"parameters": {"authentication": {"type": "api_key", "key": SECRET}}}
    responses.put({"data_sources": [source], "input": [{"file_url": f"https://host/a?sig={SECRET}"}]}, "a")
    assert SECRET not in repr(responses.list())


def test_erasing_fails_if_the_store_does():
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        url = f"redis://127.0.0.1:{unanswered.getsockname()[1]}"
        assert "may be left" in run("erase", "--salt", "ann", "--cache", url, status=1)


def test_calls_that_report_no_usage_are_counted(server, responses):
    responses.get_or_call({}, lambda _: "a")
    responses.wrap(client_of(server, "chat")).chat.completions.create(
        model="m", messages=HELLO, stream=True
    ).close()
    assert responses.savings().unmeasured_calls == 2


def test_a_miss_is_explained_by_the_nearest_request(responses):
    long = "Work with care. " * 50
    stored = asking(long + "Monday") | {"temperature": 0}
    assert "no stored request" in str(responses.explain(stored))
    responses.put(stored, "a")
    responses.put(asking("Something else") | {"temperature": 1, "seed": 1}, "b")
    assert responses.explain(stored | {"temperature": 1}).differences == (("temperature", 0, 1),)
    (late,) = responses.explain(stored | asking(long + "Tuesday")).differences
    assert late.place.endswith("].content")
    assert [found.place for found in responses.explain(stored, salt="other").differences] == ["(salt)"]


def test_a_wrapped_clients_miss_is_explained_by_its_key(server, responses):
    client = responses.wrap(client_of(server, "chat"))
    create = client.chat.completions.with_raw_response.create
    create(model="m", messages=HELLO)
    key = create(model="m", messages=HELLO, extra_headers={"x-team": "a"}).headers["x-response-cache-key"]
    assert "(header x-team): stored absent" in run("explain", key)
    assert run("explain") == run("explain", key)


def test_savings_are_the_bill_without_any_caching_less_the_bill(responses):
    read = {"usage": USAGE["usage"] | {"prompt_tokens_details": {"cached_tokens": 500_000}}}
    for model, answer in (("big", USAGE), ("big", USAGE), ("big", USAGE), ("small", read)):
        responses.get_or_call({"model": model}, lambda _, answer=answer: answer)
    responses.cache.flush()
    # Big costs 5 + 3 a call. Small costs 1 + 0.2, or 0.5 + 0.05 + 0.2 with half of its input read.
    assert run("savings", "--price", "big=5,30", "--price", "1,2") == "Saved 16.45 of 25.20 (65%).\n"
    assert json.loads(run("savings", "--json"))["saved"] == pytest.approx(2 * 1_100_000 + 450_000)
    assert responses.savings(Prices(1e-6, read=1e-6, output=0)).saved == pytest.approx(2)


def test_calls_without_usage_are_said_to_be_left_out(server, responses):
    ask(responses.wrap(client_of(server, "chat")), "chat", stream=True)
    responses.cache.flush()
    assert "Left out: 1 calls" in run("savings")
