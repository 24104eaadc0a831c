"""CachedLM in the place of a model gives what the plain model gives."""

import copy
import logging

import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig, TextIteratorStreamer, pipeline

from tests.support.language import SMOL, assert_close, bypasses, checked_prefill, tiny, tokens
from text_cache import CachedLM

SHARED = "All of this text is shared. " * 5
GREEDY = {"max_new_tokens": 4, "do_sample": False}


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOL, padding_side="left")


@pytest.fixture
def pipelines(tokenizer):
    lm = CachedLM(
        tiny(vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_token_id), tokenizer, "memory://"
    )
    return [pipeline("text-generation", model=model, tokenizer=tokenizer) for model in (lm, lm.model)]


def chat(question):
    return [{"role": "system", "content": SHARED}, {"role": "user", "content": question}]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ask", "options"),
    [
        (lambda text: SHARED + text, {}),
        (chat, {}),
        (lambda text: [SHARED + text, f"{SHARED}and a longer {text}"], {"batch_size": 2}),
        (lambda text: [chat(text), chat(f"a longer {text}")], {"batch_size": 2}),
        (chat, {"do_sample": True, "num_return_sequences": 2}),
        (chat, {"num_beams": 2, "stop_strings": ["never"]}),
    ],
)
def test_a_pipeline_hits_and_equals_the_plain_one(pipelines, tokenizer, ask, options):
    usages = []
    for text in ("first", "second"):
        answers = []
        for write, own in zip(pipelines, ({"on_usage": usages.append}, {}), strict=True):
            torch.manual_seed(0)
            answers.append(write(ask(text), tokenizer=tokenizer, **(GREEDY | options | own)))
        assert answers[0] == answers[1]
    assert usages[0].cached_tokens == 0
    assert usages[1].cached_tokens >= 35
    assert not bypasses(pipelines[0].model)


@pytest.mark.slow
def test_a_pipeline_streams_takes_a_salt_and_starts_from_nothing(pipelines, tokenizer):
    ours, plain = pipelines
    usages = []

    def streamed(write, **options):
        streamer = TextIteratorStreamer(tokenizer)
        write(SHARED, streamer=streamer, **GREEDY, **options)
        return list(streamer)

    for salt in "aab":
        assert streamed(ours, salt=salt, on_usage=usages.append) == streamed(plain)
    assert [bool(usage.cached_tokens) for usage in usages] == [False, True, False]
    assert ours("", **GREEDY) == plain("", **GREEDY)


def test_a_pipeline_logs_only_what_it_logs_for_the_plain_model(pipelines, tokenizer, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    pipelines[1](SHARED, **GREEDY)  # Some things are logged only once.
    logged = []
    for write in pipelines:
        caplog.clear()
        pipeline("text-generation", model=write.model, tokenizer=tokenizer)(SHARED, **GREEDY)
        logged.append(caplog.messages)
    assert logged[0] == logged[1]
    assert "CachedLM" in repr(pipelines[0])


@pytest.mark.slow
def test_langchain_hits_and_equals_the_plain_model(pipelines, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    from langchain_huggingface import HuggingFacePipeline

    ours, plain = (HuggingFacePipeline(pipeline=write) for write in pipelines)
    usages = []
    for use in (
        lambda llm, options: llm.invoke(SHARED + "first", pipeline_kwargs=options),
        lambda llm, options: llm.batch([SHARED + "second", SHARED + "third"], pipeline_kwargs=options),
        lambda llm, options: list(llm.stream(SHARED + "fourth", pipeline_kwargs=options)),
    ):
        assert use(ours, GREEDY | {"on_usage": usages.append}) == use(plain, GREEDY)
    assert [bool(usage.cached_tokens) for usage in usages] == [False, True, True, True]


def test_the_wrapper_acts_on_its_model_and_stays_a_cache(lm):
    assert_close(lm(tokens(9)).logits, lm.model(tokens(9)).logits)
    assert lm.to(torch.float64).eval() is lm
    assert lm.model.dtype == lm.dtype == torch.float64
    lm.generation_config = GenerationConfig(max_new_tokens=3)
    assert lm.model.generate(tokens(9)).shape == lm.generate(tokens(9)).shape == (1, 12)
    assert checked_prefill(copy.deepcopy(lm), tokens(9)) == 8
    assert not hasattr(lm, "missing")
