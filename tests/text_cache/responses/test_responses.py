"""Exact hits."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from cache_core import Budget
from tests.support.processes import run_python
from text_cache import ResponseCache
from text_cache.cli import main

REQUEST = {"model": "m", "messages": [{"role": "system", "content": "ab"}, {"role": "user", "content": "c"}]}


@pytest.fixture(params=[None, "memory://"], ids=["disk", "memory"])
def location(request):
    return request.param


def test_the_key_is_the_whole_request(location):
    responses = ResponseCache(location)
    responses.put(REQUEST, {"text": "yes"})
    reordered = {
        "messages": [dict(reversed(m.items())) for m in REQUEST["messages"]],
        "model": "m",
    }
    hit = responses.get(reordered)
    assert (hit.response, hit.kind, hit.score) == ({"text": "yes"}, "exact", 1.0)
    hit.response.clear()
    assert responses.get(REQUEST).response == {"text": "yes"}
    moved = [{"role": "system", "content": "a"}, {"role": "user", "content": "bc"}]
    for change in ({"messages": moved}, {"a_parameter_of_tomorrow": 0}, {"logit_bias": {1: 2, "3": 4}}):
        assert responses.get(REQUEST | change) is None
    assert [responses.get(REQUEST, **other) for other in ({"salt": ""}, {"endpoint": "b"})] == [None, None]


def test_streaming_a_schemas_order_and_any_field_of_another_kind_of_request_count():
    def shaped(*names):
        return REQUEST | {"schema": {"type": "object", "properties": {name: {} for name in names}}}

    for stored, asked in (
        ({"system": "Be brief", "user": "2+2?"}, {"system": "Be brief", "user": "Why?"}),
        (REQUEST, REQUEST | {"stream": True}),
        (shaped("reasoning", "answer"), shaped("answer", "reasoning")),
    ):
        responses = ResponseCache("memory://")
        responses.put(stored, "answer")
        assert responses.get(stored) and responses.get(asked) is None


def test_hits_do_not_renew_the_ttl(location, advance):
    responses = ResponseCache(location)
    responses.put(REQUEST, None)
    advance(86_000)
    assert responses.get(REQUEST).response is None
    advance(500)
    assert responses.get(REQUEST) is None


def test_the_least_recently_used_goes_first(location):
    responses = ResponseCache(location, budget=Budget(hot=2500) if location else Budget(disk=3000))
    for name in "abac":
        responses.get_or_call({"input": name}, lambda _: "x" * 1000)
    assert [bool(responses.get({"input": name})) for name in "abc"] == [True, False, True]


def test_concurrent_equal_requests_make_one_call_and_a_failure_is_not_shared(location):
    responses, calls = ResponseCache(location), []

    def call(request):
        calls.append(request)
        time.sleep(0.1)
        return 1 / (len(calls) - 1)

    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(responses.get_or_call, REQUEST, call) for _ in range(8)]
    assert [future.result() for future in futures if not future.exception()] == [1.0] * 7 and len(calls) == 2


def test_bypass_and_refresh_and_another_object_sees_it():
    first, other = ResponseCache(), ResponseCache()
    assert first.get_or_call(REQUEST, lambda _: {"error": "busy"}) and other.get(REQUEST) is None
    assert first.get_or_call(REQUEST, lambda _: 1) == other.get(REQUEST).response == 1
    assert (first.get_or_call(REQUEST, lambda _: 2, bypass=True), other.get(REQUEST).response) == (2, 1)
    assert first.get_or_call(REQUEST, lambda _: 3, refresh=True) == other.get(REQUEST).response == 3


def test_a_call_that_edits_its_request_is_stored_under_what_was_asked():
    responses = ResponseCache()
    responses.get_or_call({"messages": ["a"]}, lambda request: request["messages"].append("b"))
    assert responses.get({"messages": ["a"]}) and not responses.get({"messages": ["a", "b"]})


def test_what_is_not_json_is_refused_but_a_paid_response_is_not_lost():
    responses = ResponseCache()
    for request, response in (("Hello", 1), ({"input": object()}, 1), (REQUEST, {1})):
        with pytest.raises(TypeError, match=r"is a dict|is JSON data"):
            responses.put(request, response)
    with pytest.warns(UserWarning, match="not cached"):
        assert responses.get_or_call(REQUEST, lambda _: {1}) == {1}
    assert responses.cache.keys() == []


def test_a_refresh_that_cant_be_stored_takes_the_former_response_with_it(location):
    responses = ResponseCache(location)
    responses.put(REQUEST, "outdated")
    with pytest.warns(UserWarning, match="not cached"):
        responses.get_or_call(REQUEST, lambda _: {1}, refresh=True)
    assert responses.get(REQUEST) is None


@pytest.mark.slow
def test_stats_add_up_over_processes_which_import_no_model_library():
    code = """
        import sys
        from text_cache import ResponseCache
        ResponseCache().get_or_call({}, lambda _: {"usage": {"prompt_tokens": 30, "completion_tokens": 12}})
        assert not {"torch", "openai", "httpx2"} & set(sys.modules)
    """
    for _ in range(3):
        run_python(code)
    shown = CliRunner().invoke(main, ["cache", "stats"]).stdout
    assert "exact hits: 2" in shown and "tokens saved: 84" in shown and "67%" in shown
