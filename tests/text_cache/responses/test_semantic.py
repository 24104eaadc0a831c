"""Hits by meaning, with the real models. The pairs in tests/data are model-labelled."""

import copy
import pickle

import pytest

from cache_core import Budget, BytesCodec, Cache
from tests.support.forks import holding, in_a_fork
from tests.support.processes import ROOT
from tests.support.questions import asking, pairs_in, served
from text_cache import ResponseCache
from text_cache.responses.semantic import index, matcher
from text_cache.responses.store import ResponseCodec

STORED, ASKED = "How do I reset my password?", "How can I reset my password?"
pytestmark = pytest.mark.usefixtures("shared_models")


@pytest.fixture
def responses():
    return ResponseCache(semantic=True)


def refusals(responses):
    return [name.removeprefix("refused: ") for name in responses.cache.stats.counters if "refused" in name]


@pytest.mark.slow
def test_arithmetic_in_words(responses):
    responses.put(asking("What is 2+2?"), "4")
    responses.put(asking("What is 17 * 31?"), "527")
    hit = responses.get(asking("Calculate the sum of two and two"))
    assert (hit.response, hit.kind, hit.question) == (
        "4",
        "semantic",
        "What is 2+2?",
    ) and 0.8 < hit.score <= 1
    assert responses.get(asking("Multiply seventeen by thirty-one")).response == "527"
    assert responses.get(asking("What is 2+3?")) is None and refusals(responses) == ["numbers"]


@pytest.mark.slow
def test_no_near_miss_is_served_and_most_paraphrases_are(responses):
    misses = pairs_in(ROOT / "tests/data/near_misses.tsv", same=False)
    assert served(responses, misses + [pair[::-1] for pair in misses]) == [] and len(misses) == 48
    assert len(served(responses, pairs_in(ROOT / "tests/data/paraphrases.tsv", same=True))) >= 26


def both_ways(pairs):
    return pairs + [pair[::-1] for pair in pairs]


@pytest.mark.slow
def test_greetings_thanks_capitals_and_typos_do_not_matter(responses):
    typed = [
        "Hi! How do I reset my password? Thanks \U0001f64f",
        "hey there \U0001f44b how do i reset my password thx",
        "Good morning,\n\nHow do I reset my password?\n\nThank you very much in advance!",
        "Hello team - quick question: how do I reset my password? \U0001f642",
        "HOW DO I RESET MY PASSWORD",
        "How Do I Reset My Password",
        "How do I RESET my password???",
        *(
            f"how do i reset my {word}"
            for word in ("pasword", "passwrod", "passwird", "passwor", "passwordd")
        ),
        "hwo do i reset my password",
        "How do I resett my password?",
    ]
    pairs = [(STORED, text) for text in typed] + [
        ("When will I receive my refund?", "when will i recieve my refund"),
        ("What is the capital of Australia?", "What is the capital of Austrlia?"),
        ("Convert 10 GB to MB", "convert 10 gb to mb"),
        ("Who is the US president?", "WHO IS THE US PRESIDENT"),
        ("¿Cómo cambio mi contraseña?", "¡Hola! cómo cambio mi contrseña? Muchas gracias"),
    ]
    assert served(responses, both_ways(pairs)) == both_ways(pairs)


def test_what_only_looks_like_a_courtesy_or_a_typo(responses):
    pairs = [
        ("What is the French for thanks", "What is the French for cheers"),
        ("Translate into French: See you, thanks", "Translate into French: See you"),
        ("What does this mean? \U0001f64f", "What does this mean? \U0001f44d"),
        ('Why does "pasword" fail the check?', 'Why does "password" fail the check?'),
        ("How do I spell pasword?", "How do I spell password?"),
        ("What is an alkane?", "What is an alkyne?"),
        ("How do I start a trial?", "How do I start a trail?"),
        ("How do I install gunicorn?", "How do I install unicorn?"),
        ("Convert 10 mb to bytes", "Convert 10 Mb to bytes"),
    ]
    assert served(responses, both_ways(pairs)) == []


@pytest.mark.slow
def test_endings_and_grammar_that_change_the_question_in_any_language(responses):
    pairs = [
        ("Cuántos años tienes?", "Cuántos años tiene?"),
        ("Wo wohnst du?", "Wo wohntest du?"),
        ("Quand arrive le train ?", "Quand arrivera le train ?"),
        ("Waar is de winkel?", "Waar is de winkeltje?"),
        ("Где работает Иван?", "Где работал Иван?"),
        ("Who owns Twitter?", "Who owned Twitter?"),
        ("Who teaches the class?", "Who taught the class?"),
        ("Who wins the election?", "Who will win the election?"),
        ("Where can I recycle glass?", "Where can I recycle glasses?"),
        ("Who is the best actor?", "Who is the best actress?"),
        ("Find a cheap hotel in Rome", "Find the cheapest hotel in Rome"),
        ("I am a child. Can I take aspirin?", "I have a child. Can I take aspirin?"),
        ("Do dogs eat grapes?", "Can dogs eat grapes?"),
        ("Can I pay with PayPal?", "Can I get paid with PayPal?"),
    ]
    assert served(responses, both_ways(pairs)) == []


@pytest.mark.slow
def test_negation_direction_and_tense(responses):
    pairs = [
        ("Which plants need sunlight?", "Which plants don't need sunlight?"),
        ("How do I list files that are not tracked?", "How do I list files that are tracked?"),
        ("How do I convert a string to a list?", "How do I get a string from a list?"),
        ("Who beat Ali?", "Who was beaten by Ali?"),
        ("Why do prices rise?", "Why did prices rise?"),
    ]
    assert served(responses, both_ways(pairs)) == []


SYNONYMS = ("How often should I water a cactus?", "How frequently should I water a cactus?")
VETOED = ("Why is the cat in the box?", "Why is the cat on the box?")


def test_the_nli_model_accepts_synonyms_and_vetoes_what_the_rules_pass(responses):
    assert served(responses, [SYNONYMS, VETOED]) == [SYNONYMS]


def test_without_the_nli_model_the_rules_go_on_alone(monkeypatch, tmp_path):
    monkeypatch.setattr(matcher, "NLI_MODEL", str(tmp_path))
    with pytest.warns(UserWarning, match="rules alone"):
        responses = ResponseCache(semantic=True)
    passed = [(STORED, "Hi, how can i reset my pasword"), VETOED]
    negated = ("Why is it not on if it is not wet?", "Why is it not on if it is wet?")
    assert served(responses, [*passed, SYNONYMS, negated]) == passed
    assert served(responses, pairs_in(ROOT / "tests/data/near_misses.tsv", same=False)) == []


def test_a_new_process_reads_only_the_entries_since_the_snapshot(monkeypatch):
    monkeypatch.setattr(index, "ENTRIES_AT_ONCE", 10)
    writer = ResponseCache(semantic=True)
    for number in range(23):
        writer.put(asking(f"What is {number}+1?"), number)
    writer.report(writer.get(asking("What is 5+1?")))
    decoded, decode = [], ResponseCodec.decode
    monkeypatch.setattr(ResponseCodec, "decode", lambda *given: decoded.append(1) or decode(*given))
    reader = ResponseCache(semantic=True)
    assert len(decoded) == 3
    assert [reader.get(asking(f"Add {number} and 1")).response for number in (0, 22)] == [0, 22]
    assert reader.get(asking("Add 5 and 1")) is None
    snapshots = Cache(index.SNAPSHOTS, BytesCodec())
    assert snapshots.keys() and ResponseCache().erase(writer.list()[0].key) and not snapshots.keys()


def test_a_refused_candidate_gives_way_to_the_next(responses):
    responses.put(asking("How do I turn off dark mode?"), "off")
    assert responses.get(asking("How do I turn on dark mode?")) is None
    responses.put(asking("Find flights from Paris to London"), "north")
    responses.put(asking("Please find flights to Paris from London!"), "south")
    assert responses.get(asking("Find flights from London to Paris")).response == "south"


def test_all_but_the_last_user_text_must_be_equal(responses):
    def request(text, system="Be brief", earlier="Hi", picture="a", **more):
        content = [{"type": "image_url", "image_url": picture}, {"type": "text", "text": text}]
        turns = [("system", system), ("user", earlier), ("assistant", "Hello"), ("user", content)]
        return {"messages": [{"role": role, "content": said} for role, said in turns], **more}

    responses.put(request(STORED), "answer")
    assert responses.get(request(ASKED)).kind == "semantic"
    for change in (
        {"system": "Be brief."},
        {"earlier": "Hi!"},
        {"picture": "b"},
        {"tools": []},
        {"tool_choice": "any"},
    ):
        assert responses.get(request(ASKED, **change)) is None
    assert responses.get(request(ASKED), salt="other") is None


@pytest.mark.parametrize(
    ("reason", "make"),
    [
        ("tool turn", lambda text: {"messages": [{"role": "tool", "content": text}]}),
        ("tool turn", lambda text: {"input": [{"type": "function_call_output", "output": text}]}),
        ("tool turn", lambda text: asking([{"type": "tool_result"}, {"type": "text", "text": text}])),
        ("too long", lambda text: asking("Read this well. " * 80 + text)),
        ("unreadable", lambda text: asking(text + " \U0001f600")),
        ("unreadable", lambda text: asking(text + " สวัสดี")),
    ],
)
def test_what_only_an_exact_hit_may_serve(responses, reason, make):
    responses.put(make(STORED), "answer")
    assert responses.get(make(ASKED)) is None and refusals(responses) == [reason]
    assert responses.get(make(STORED)).kind == "exact"


def test_details_that_an_embedding_cannot_see(responses):
    pairs = [
        ("Convert 10 MB to bytes", "Convert 10 Mb to bytes"),
        ("Fix this:\nif a:\n  b()\nc()", "Fix this:\nif a:\n  b()\n  c()"),
        ('Count the words in "the cat"', 'Count the words in "a cat"'),
        ("What is (2+3)*4?", "What is 2+3*4?"),
        ("What is 5!", "What is 5?"),
    ]
    assert served(responses, pairs) == []


@pytest.mark.slow
def test_short_replies_small_words_and_two_swaps_in_one_frame(responses):
    dose = "What is the recommended daily dose of {} for a healthy adult with a {} headache?"
    pairs = [
        ("Yes, please", "No, thanks"),
        ("Yes, cancel my order", "No, cancel my order"),
        ("Thanks!", "Hello!"),
        (dose.format("ibuprofen", "mild"), dose.format("aspirin", "severe")),
        ("Where does Messi play?", "Where did Messi play?"),
        ("What is my account balance?", "What is an account balance?"),
        ("Can you delete my account?", "Can I delete my account?"),
        ("What does cd .. do?", "What does cd . do?"),
    ]
    assert served(responses, pairs + [pair[::-1] for pair in pairs]) == []


def test_another_processs_entries_are_seen_at_once_and_after_a_restart(responses):
    responses.put({"input": "Why is the sky blue?"}, "light")
    assert responses.get({"input": ASKED}) is None

    def restart():
        other = ResponseCache(semantic=True)
        other.put({"input": STORED}, other.get({"input": "What makes the sky blue?"}).response)

    in_a_fork(restart)
    assert responses.get({"input": ASKED}).response == "light"


@pytest.mark.slow
@pytest.mark.parametrize("location", [None, "memory://"])
def test_a_vector_goes_with_its_entry_and_only_then(location, advance):
    budget = Budget(hot=30_000) if location else Budget(disk=30_000)
    responses = ResponseCache(location, ttl=100, semantic=True, budget=budget)
    responses.put(asking(STORED), "kept")
    for number in range(40):
        responses.put(asking(f"What is {number}+1?"), number)
        assert responses.get(asking(ASKED)).response == "kept"
    assert (
        responses.get(asking("Add 0 and 1")) is None and responses.get(asking("Add 39 and 1")).response == 39
    )
    advance(101)
    assert responses.get(asking(ASKED)) is None


@pytest.mark.slow
def test_a_pickle_serves_by_meaning_from_the_same_folder_and_keeps_its_settings():
    responses = ResponseCache("folder", semantic=True, verifier=str.__gt__)
    responses.put(asking(ASKED), "answer")
    responses.put(asking("Calculate the sum of two and two"), "4")
    responses.report(responses.get(asking("What is 2+2?")))
    other = pickle.loads(pickle.dumps(responses))
    assert other.get(asking(STORED)).question == ASKED
    assert other.get(asking("What is 2+2?")) is None
    assert other.get(asking("How can I reset my password")) is None
    assert refusals(other) == ["reported", "verifier"]


@pytest.mark.parametrize("location", [None, "memory://"])
def test_a_deep_copy_and_its_original_serve_each_others_questions(location):
    responses = ResponseCache(location, semantic=True)
    responses.put(asking(STORED), "answer")
    other = copy.deepcopy(responses)
    other.put(asking("What is 2+2?"), "4")
    assert other.get(asking(ASKED)).response == "answer"
    assert responses.get(asking("Calculate the sum of two and two")).response == "4"


@pytest.mark.slow
def test_a_fork_serves_by_meaning_while_other_threads_search_and_embed(responses, two_threads):
    responses.put(asking(STORED), "answer")

    def child():
        assert responses.get(asking("How would I reset the password?")).response == "answer"

    with holding(responses._matcher._index._lock, responses._flights._lock):
        in_a_fork(child)
    for model in (responses._matcher._embedder, responses._matcher._judge._model):
        with holding(model._lock, seconds=0.1):
            in_a_fork(child)


def test_a_reported_match_is_served_by_nobody_again(responses):
    responses.put(asking(STORED), "answer")
    responses.report(responses.get(asking(ASKED)))
    other = ResponseCache(semantic=True)
    assert other.get(asking("How should I reset my password, please?")) is None and refusals(other) == [
        "reported"
    ]
    assert other.get(asking(STORED)).response == "answer"


@pytest.mark.parametrize(
    ("verdict", "is_served"), [(lambda: True, True), (lambda: False, False), (lambda: 1 / 0, False)]
)
def test_a_verifier_has_the_last_word(verdict, is_served):
    seen = []
    responses = ResponseCache(semantic=True, verifier=lambda *pair: seen.append(pair) or verdict())
    responses.put(asking(STORED), "answer")
    assert bool(responses.get(asking(ASKED))) == is_served and seen == [(ASKED, STORED)]


@pytest.mark.slow
def test_it_is_off_by_default_and_each_model_has_its_own_vectors(responses):
    responses.put(asking(STORED), "answer")
    assert ResponseCache().get(asking(ASKED)) is None
    model = matcher.Embedder("sentence-transformers/all-MiniLM-L6-v2")._model
    model.save("copy")
    assert ResponseCache(semantic="./copy").get(asking(ASKED))
    tuned = type(model)("copy")
    next(tuned.parameters()).data[0] += 1
    tuned.save("tuned")
    assert ResponseCache(semantic="./tuned").get(asking(ASKED)) is None
