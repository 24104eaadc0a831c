import pytest

from text_cache.responses.flow import Action, Options, decide

PLAIN = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
SEARCHING = PLAIN | {"web_search_options": {}}


@pytest.mark.parametrize(
    ("body", "asked", "action", "reason"),
    [
        (PLAIN, "", Action.READ_THROUGH, None),
        (PLAIN, "refresh", Action.REFRESH, None),
        (PLAIN, "bypass refresh replayable", Action.BYPASS, "asked"),
        (SEARCHING, "refresh", Action.BYPASS, "provider tool"),
        (SEARCHING, "replayable", Action.READ_THROUGH, None),
        (PLAIN, "only_if_cached", Action.REPLAY_ONLY, None),
        (PLAIN, "only_if_cached refresh", Action.REJECT, None),
        (SEARCHING, "only_if_cached", Action.REJECT, "provider tool"),
        (PLAIN, "offline only_if_cached refresh", Action.REPLAY_ONLY, None),
        (SEARCHING, "offline", Action.REPLAY_ONLY, "provider tool"),
    ],
)
def test_offline_outranks_only_if_cached_then_bypass_then_refresh(body, asked, action, reason):
    options = Options(*(name in asked.split() for name in Options._fields))
    assert decide(body, options) == (action, reason)
