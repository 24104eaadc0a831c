"""`Documents`: prompts made of any texts in any order, from KV that was computed once for each text.

A text's KV is moved into place, and the tokens that matter most to the question are computed again, now
seeing the texts before them. The idea is CacheBlend's (Yao et al., EuroSys 2025). It is approximate.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from text_cache.local.transformers import upstream
from text_cache.local.transformers.documents.assembly import AssembledPrompt, Assembler, Stored, Warmed
from text_cache.local.transformers.documents.recompute import attention_from, recompute
from text_cache.local.transformers.documents.rotation import Rotation, find_rotations, move, streams_of
from text_cache.local.transformers.documents.selection import select_tokens
from text_cache.local.transformers.documents.tokens import PartTokenizer, Span
from text_cache.local.transformers.kv.engine import Engine, Session
from text_cache.local.transformers.kv.layers import Unsupported
from text_cache.local.transformers.kv.workspace import Workspace

# Only the end of a long question picks tokens, which bounds the time and memory that picking takes.
MAX_QUESTION_TOKENS = 64
PROBE_TOKENS, PROBE_DISTANCE = 6, 100


@dataclass(frozen=True)
class DocumentPrompt(AssembledPrompt):
    _texts: list[list[int]] = field(repr=False)
    _parts: PartTokenizer = field(repr=False)


class Documents(Assembler[DocumentPrompt]):
    """What `CachedLM.documents` returns. Safe from several threads.

    Args:
        system: The text that every prompt starts with. Documents are computed behind it.
        recompute: The share of the documents' tokens that each prompt computes again. 1 is exact.
    """

    _kind, _title = "document", "Documents"
    _share: float
    _rotations: list[Rotation | None]
    _parts: PartTokenizer
    _opening: list[int]
    _closing: list[int]

    def __init__(self, engine: Engine, tokenizer: Any, system: str | None, recompute: float) -> None:
        if isinstance(recompute, bool) or not isinstance(recompute, Real):
            raise TypeError(f"`recompute` is a number from 0 to 1, not {type(recompute).__name__}.")
        if not 0 <= float(recompute) <= 1:
            raise ValueError(f"`recompute` is a share from 0 to 1, such as 0.3, not {recompute}.")
        if not isinstance(system, str | None):
            raise TypeError(f"The system text must be a string, not {type(system).__name__}.")
        super().__init__(engine, tokenizer)
        self._share = float(recompute)
        with self._session(None) as session:
            self._rotations = self._self_check(session)
        self._parts, system = PartTokenizer(tokenizer, self._limit), (system or "").strip()
        self._opening, between, self._closing = self._parts.frame(has_system=bool(system))
        if system:
            tokenize = self._parts.tokens if between else self._parts.paragraph
            self._opening += [*tokenize(system, "The system text"), *between]
        self._check_length(len(self._opening) + len(self._closing) + 1, "The system text")

    def prompt(self, question: str, texts: Iterable[str]) -> DocumentPrompt:
        """The system text, and a user's message of the texts in this order and then the question."""
        asked = self._parts.tokens(question, "The question")
        if not question.strip():
            raise ValueError("The question is empty. Give some text to follow the documents.")
        documents, length = [], len(self._opening) + len(asked) + len(self._closing)
        self._check_length(length, "The question")
        for tokens in self._tokenized(texts):
            documents.append(tokens)
            length += len(tokens)
            self._check_length(length, f"With document {len(documents):,}, the prompt")
        batch = self._batch(Span.at(0, chain(self._opening, *documents, asked, self._closing)))
        return DocumentPrompt(batch.ids, batch.positions, documents, self._parts)

    def warm(self, texts: Iterable[str], salt: str | None = None) -> Warmed:
        """Compute and store each text that isn't cached. They are read one at a time."""
        return self._warm(map(self._span, self._tokenized(texts)), salt)

    def _tokenized(self, texts: Iterable[str]) -> Iterator[list[int]]:
        if isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Iterable):
            raise TypeError(f"`texts` is a list of strings, not {type(texts).__name__}.")
        for number, text in enumerate(texts, 1):
            tokens = self._parts.paragraph(text, title := f"Document {number:,}")
            if not text.strip():
                raise ValueError(f"{title} is empty.")
            self._check_length(len(self._opening) + len(tokens), title)
            yield tokens

    def _check_length(self, length: int, title: str) -> None:
        if length > self._limit:
            raise ValueError(f"{title} needs {length:,} positions, and this model has {self._limit:,}.")

    def _span(self, text: list[int]) -> Span:
        """Every text is stored as if it came first, so one entry serves any place in any prompt."""
        return Span.at(0, chain(self._opening, text))

    @contextmanager
    def _assembled(self, session: Session, prompt: DocumentPrompt, rows: int) -> Iterator[tuple[Any, int]]:
        engine, layers, opening = self._engine, session.support.layers, len(self._opening)
        texts = prompt._texts or [[]]
        stored = self._stored_once(session, texts)
        distances = torch.zeros(len(prompt), dtype=torch.long)
        is_cached = torch.zeros(len(prompt), dtype=torch.bool)
        with engine.computing(layers.layout, rows, len(prompt)) as workspace:
            workspace.forget()
            column = 0
            for text, (path, cached) in zip(texts, stored, strict=True):
                first = opening if column else 0  # The first text brings the opening with it.
                distance, end = column - first, opening + len(text)
                workspace.place(slice(None), distance, path, first, end)
                distances[column : distance + end] = distance
                is_cached[column : distance + cached] = True
                column = distance + end
            exact = opening + len(texts[0])
            with torch.no_grad():
                placed = layers.cache_in(workspace, column, len(prompt))
                move(engine.model, placed, self._rotations, distances[exact:column])
                whole = layers.cache_in(workspace, len(prompt), len(prompt))
                chosen = self._blend(whole, self._batch_of(prompt).ids, range(exact, column))
            is_cached[chosen] = False
            cached = int(is_cached.sum())
            yield layers.cache_in(workspace, len(prompt) - 1, len(prompt)), cached
        self._count(session, prompt, cached, stored)

    def _stored_once(self, session: Session, texts: list[list[int]]) -> list[Stored]:
        """A text that a prompt has twice was no more cached the second time."""
        stored = {
            text: self._stored(session, self._span(list(text))) for text in dict.fromkeys(map(tuple, texts))
        }
        return [stored[tuple(text)] for text in texts]

    def _blend(self, cache: Any, ids: Tensor, moved: range) -> Tensor:
        """Compute some of the `moved` columns again, and the question but its last token.

        Returns the former.
        """
        question = torch.arange(moved.stop, ids.shape[1])
        # The first text is exact as it is, so its share goes to the others.
        count = math.ceil(round(self._share * (moved.stop - len(self._opening)), 6))
        chosen = torch.arange(moved.start, moved.stop)[:count]
        if 0 < count < len(moved):
            recompute(self._engine, cache, ids, question[:-MAX_QUESTION_TOKENS])
            attention = attention_from(self._engine, cache, ids, question[-MAX_QUESTION_TOKENS:])
            chosen = moved.start + select_tokens(attention[..., moved.start : moved.stop], count)
        recompute(self._engine, cache, ids, torch.cat([chosen, question[:-1]]))
        return chosen

    def _made(self, prompt: object) -> bool:
        return isinstance(prompt, DocumentPrompt) and prompt._parts is self._parts

    @torch.no_grad()
    def _self_check(self, session: Session) -> list[Rotation | None]:
        """Compute a few tokens at two places, to find how KV moves. Then check that they can be redone."""
        engine, model, layers = self._engine, self._engine.model, session.support.layers
        if upstream.changes_with_length(model):
            raise Unsupported(f"a window, or RoPE that changes, sets in after {self._limit:,} tokens")
        vocabulary = upstream.vocabulary_size(model)
        tokens = torch.linspace(vocabulary // 8, vocabulary // 2, PROBE_TOKENS).long().tolist()
        distance = min(PROBE_DISTANCE, self._limit - PROBE_TOKENS)
        here, there = (self._batch(Span.at(position, tokens)) for position in (0, distance))
        caches = [engine.forward(batch, use_cache=True)[upstream.CACHE] for batch in (here, there)]
        tolerance = 0.15 if upstream.precision() or model.dtype.itemsize < 4 else 2e-3
        goals, others = map(streams_of, caches)
        rotations = find_rotations(model, goals, others, distance, tolerance)
        cache = layers.cache_in(Workspace(layers.layout, 1, PROBE_TOKENS), PROBE_TOKENS, PROBE_TOKENS)
        columns = torch.arange(1, PROBE_TOKENS, 2)
        for stream, goal in zip(streams_of(cache), goals, strict=True):
            stream.copy_(goal)[:, :, columns] = 0
        try:
            attention_from(engine, cache, here.ids, columns)
        except (RuntimeError, TypeError, ValueError) as error:  # Some build on a mask of two dimensions.
            raise Unsupported("it can't compute single tokens again") from error
        for stream, goal in zip(streams_of(cache), goals, strict=True):
            if not (stream - goal).float().norm() <= tolerance * goal.float().norm():
                raise Unsupported("it can't compute single tokens again")
        return rotations
