"""A stored response."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cache_core import Codec, packing


class Question(NamedTuple):
    scope: str  # All else in the request, and the embedding model.
    text: str
    vector: NDArray[np.float32]


class Details(NamedTuple):
    """These facts serve to list, erase and explain an entry. Older entries have none."""

    stored_at: float
    expires_at: float | None
    model: str
    tags: list[str]
    context: dict[str, str]  # Hashes of the key's other parts, such as the salt.
    request: str  # An excerpt, as JSON that a hit needn't parse.
    output_tokens: int
    recording_key: str | None = None  # Its key as a recording, in which no credential has a part.
    flaw: str | None = None  # Of a refusal, which only a recording run keeps.
    status: int = 200


class ResponseEntry(NamedTuple):
    body: bytes  # JSON, so that each hit gets objects of its own.
    tokens: int  # What the response was billed.
    question: Question | None
    details: Details | None = None


class ResponseCodec(Codec[ResponseEntry]):
    def encode(self, value: ResponseEntry) -> bytes:
        body = np.frombuffer(value.body, np.uint8)
        notes = {"tokens": value.tokens, "details": value.details}
        if value.question is None:
            return packing.pack([body], notes)
        scope, text, vector = value.question
        return packing.pack([body, vector], notes | {"scope": scope, "question": text})

    def decode(self, data: memoryview) -> ResponseEntry:
        (body, *vector), notes = packing.unpack(data)
        question = Question(notes["scope"], notes["question"], vector[0].copy()) if vector else None
        details = Details(*notes["details"][: len(Details._fields)]) if notes.get("details") else None
        return ResponseEntry(body.tobytes(), notes["tokens"], question, details)

    def size(self, value: ResponseEntry) -> int:
        question, details = value.question, value.details
        return (
            len(value.body)
            + (len(question.text) + question.vector.nbytes if question else 0)
            + (len(details.request) if details else 0)
        )
