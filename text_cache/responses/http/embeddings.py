"""An exchange with /embeddings. Each input has its own entry, so a batch sends only its new ones."""

import json
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from text_cache.responses.http.exchange import Exchange
from text_cache.responses.request import Call
from text_cache.responses.store import Hit
from text_cache.responses.usage import token_counts, usage_of


def inputs_of(body: dict[str, Any]) -> list[Any] | None:
    """Return the inputs, each a text or a list of tokens, or None if the body has another form."""
    given = body.get("input")
    inputs = [given] if _is_input(given) else given
    return inputs if isinstance(inputs, list) and inputs and all(map(_is_input, inputs)) else None


def _is_input(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and bool(value) and isinstance(value[0], int))


class EmbeddingExchange(Exchange):
    """An entry is the response that its input would have got alone."""

    _found: dict[str, Any] | None = None  # By key.
    _is_reduced = False

    @cached_property
    def _calls(self) -> list[Call]:
        keyed = (self.keyed(self.body | {"input": text}) for text in inputs_of(self.body) or ())
        return [replace(self.call, request=request, legacy=None, by_meaning=False) for request in keyed]

    @cached_property
    def _distinct(self) -> dict[str, Call]:
        return {call.request.key: call for call in self._calls}

    @property
    def _missing(self) -> list[Call]:
        return [call for key, call in self._distinct.items() if key not in (self._found or ())]

    @property
    def missed_call(self) -> Call:
        return next(iter(self._missing), self.call)

    def look_up(self) -> list[Hit] | None:
        found = zip(self._distinct, self.store.get_many(list(self._distinct.values())), strict=True)
        hits = {key: hit for key, hit in found if hit}
        self._found = {key: hit.response for key, hit in hits.items()}
        return list(hits.values()) if len(hits) == len(self._distinct) else None

    def replayed(self, hits: list[Hit]) -> bytes:
        return self._merged(self._found or {})

    def rewritten(self) -> dict[str, Any] | None:
        self._is_reduced = bool(self._found) or len(self._distinct) < len(self._calls)
        if not self._is_reduced:
            return None
        return self.body | {"input": [call.request.fields["input"] for call in self._missing]}

    def rewriting_was_refused(self, original_was_taken: bool) -> None:
        self._is_reduced = False

    def finish_body(self, content: bytes) -> bytes | None:
        sent = self._missing if self._is_reduced else self._calls
        try:
            body = json.loads(content)
            singles = _split(body, [len(call.request.fields["input"]) for call in sent])
        except (ValueError, LookupError, TypeError, AttributeError):
            was_reduced, self._is_reduced = self._is_reduced, False
            return None if was_reduced else content
        self.count_sent(usage_of(body))
        answers = [(call, single, usage_of(single)) for call, single in zip(sent, singles, strict=True)]
        self.keep(answers, None, body)
        if not self._is_reduced:
            return content
        return self._merged((self._found or {}) | {call.request.key: single for call, single, _ in answers})

    def _merged(self, singles: dict[str, Any]) -> bytes:
        in_order = [singles[call.request.key] for call in self._calls]
        data = [single["data"][0] | {"index": index} for index, single in enumerate(in_order)]
        tokens = sum(single["usage"]["prompt_tokens"] for single in in_order)
        return json.dumps(in_order[0] | {"data": data, "usage": _usage(tokens)}).encode()


def _split(body: dict[str, Any], lengths: list[int]) -> list[dict[str, Any]]:
    """The provider bills only the batch, so its tokens are shared out by length."""
    items = {item.get("index", position): item for position, item in enumerate(body["data"])}
    if len(body["data"]) != len(lengths) or not all(item["embedding"] for item in items.values()):
        raise ValueError("An embedding is missing.")
    tokens, total = sum(token_counts(usage_of(body)).values()), sum(lengths) or 1
    ends = [tokens * end // total for end in accumulate(lengths, initial=0)]
    return [
        body | {"data": [items[index] | {"index": 0}], "usage": _usage(end - start)}
        for index, (start, end) in enumerate(pairwise(ends))
    ]


def _usage(tokens: int) -> dict[str, int]:
    return {"prompt_tokens": tokens, "total_tokens": tokens}
