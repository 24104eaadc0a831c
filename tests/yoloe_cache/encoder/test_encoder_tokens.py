"""Our tokenizer gives open_clip's ids."""

import sys

import open_clip
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.seeded import dataset_names, tokenize
from yoloe_cache.encoder.tokens import installed_merges, tokenizer, warn_of_overlong

PIECES = [
    *["Crème BRÛLÉE", "e\u0301", "İ", "ΟΔΟΣ", "消防车", "🚒", "👩‍👩‍👧", "caf\u00c3\u00a9", "\uff21\ufb01"],
    *["&amp;amp;", "&#128658;", "&nbsp;", "<b>", "</w>", "it's", "IT\u2019LL", "'\u017f", "12½", "aaaaa"],
    *["<end_of_text>", "<START_of_text>", "<\u017ftart_of_text>", " ", "\t\n", "\x00", "\x1c", "\ud83d", ""],
]


def test_real_and_awkward_names():
    names = [*PIECES, "x " * 75, "y " * 76, *dataset_names("lvis")]
    assert tokenizer(None).padded(names) == open_clip.tokenize(names).tolist() == tokenize(names).tolist()


@pytest.mark.slow
@settings(deadline=None, database=None, max_examples=200)
@given(st.lists(st.text() | st.sampled_from(PIECES), max_size=6).map("".join))
def test_any_text(text):
    assert tokenizer(None).padded([text]) == open_clip.tokenize([text]).tolist()


def test_only_a_name_of_too_many_tokens_is_overlong(recwarn):
    warn_of_overlong(["x " * 75])
    assert not recwarn
    with pytest.warns(UserWarning, match="too long"):
        warn_of_overlong(["x " * 76])


def test_without_open_clip_the_error_names_the_full_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "open_clip", None)
    with pytest.raises(ValueError, match=r"open_clip is not installed.*slim"):
        installed_merges()
