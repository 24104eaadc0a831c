"""Responses that were stored without their details, under keys as spelled, and with them."""

import shutil
from pathlib import Path

import pytest

from tests.formats.write_responses_fixture import REQUEST
from tests.support.providers import chat_answer
from tests.support.sdks import HELLO, offline_openai
from text_cache import ResponseCache


def opened(name):
    return ResponseCache(shutil.copytree(Path(__file__).with_name(name), "copy"))


def answer(responses, **options):
    client = offline_openai(lambda body: chat_answer(body, "New", 9, 0, 0)[0])
    client = responses.wrap(client, salt="tenant", share_between_keys=True)
    return client.chat.completions.create(**REQUEST, **options).choices[0].message.content


@pytest.mark.parametrize("name", ["responses-plain", "responses-detailed"])
def test_entries_hit_until_they_are_refreshed(name):
    responses = opened(name)
    assert (answer(responses), responses.get(REQUEST).response) == ("Wrapped", "Put")
    assert answer(responses, extra_headers={"Cache-Control": "no-cache"}) == answer(responses) == "New"
    assert len(responses.list()) == 2


def test_entries_without_details_count_as_old_and_are_not_passed_over_in_silence():
    responses = opened("responses-plain")
    with pytest.warns(UserWarning, match="2 entries were passed over"):
        assert responses.erase(salt="tenant") == 0
    assert responses.erase(older_than=1e9) == 2


def test_details_are_read():
    (entry,) = opened("responses-detailed").list(salt="tenant", model="m")
    assert (entry.request["messages"], entry.tokens, entry.expires_at) == (HELLO, 14, None)


def test_recordings_are_replayed():
    responses = ResponseCache("memory://", offline=True)
    assert responses.import_recordings(Path(__file__).with_name("recordings-1")) == 2
    client = responses.wrap(offline_openai(None, api_key="another"), salt="tenant")
    assert client.chat.completions.create(**REQUEST).choices[0].message.content == "Wrapped"
    assert responses.get_or_call(REQUEST, None) == "Put"
