"""A stored response."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cache_core import Codec, packing


class Question(NamedTuple):
    scope: str  # All else in the request, and the embedding model.
    text: str
    vector: NDArray[np.float32]


class Entry(NamedTuple):
    body: bytes  # JSON, so that each hit gets objects of its own.
    tokens: int  # What the response was billed.
    question: Question | None


class EntryCodec(Codec[Entry]):
    def encode(self, value: Entry) -> bytes:
        body = np.frombuffer(value.body, np.uint8)
        if value.question is None:
            return packing.pack([body], {"tokens": value.tokens})
        scope, text, vector = value.question
        return packing.pack([body, vector], {"tokens": value.tokens, "scope": scope, "question": text})

    def decode(self, data: memoryview) -> Entry:
        (body, *vector), notes = packing.unpack(data)
        question = Question(notes["scope"], notes["question"], vector[0].copy()) if vector else None
        return Entry(body.tobytes(), notes["tokens"], question)

    def size(self, value: Entry) -> int:
        return len(value.body) + (
            len(value.question.text) + value.question.vector.nbytes if value.question else 0
        )
