"""`Documents`: prompts made of any texts in any order, from KV that was computed once for each text."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from text_cache.local.transformers.documents.assembly import AssembledPrompt, Assembler, Piece
from text_cache.local.transformers.kv.engine import Engine
from text_cache.local.usage import Usage


class Documents(Assembler):
    """Makes prompts of retrieved texts, each computed behind `system`. It is safe from several threads."""

    _kind, _title, _must_move = "document", "Documents", True

    def __init__(self, engine: Engine, tokenizer: Any, system: str | None, recompute: float) -> None:
        if not isinstance(system, str | None):
            raise TypeError(f"The system text must be a string, not {type(system).__name__}.")
        super().__init__(engine, tokenizer, recompute)
        system = (system or "").strip()
        self._opening, between, self._closing = self._tokenizer.frame(has_system=bool(system))
        if system:
            tokenize = self._tokenizer.tokens if between else self._tokenizer.paragraph
            self._opening += [*tokenize(system, "The system text"), *between]
        self._check_length(len(self._opening) + len(self._closing) + 1, "The system text")

    def prompt(self, question: str, texts: Iterable[str]) -> AssembledPrompt:
        """Join the system text, and a user's message of the texts in this order and then the question."""
        asked = self._tokenizer.tokens(question, "The question")
        if not question.strip():
            raise ValueError("The question is empty. Give some text to follow the documents.")
        documents, length = [], len(self._opening) + len(asked) + len(self._closing)
        self._check_length(length, "The question")
        for tokens in self._tokenized(texts):
            documents.append([Piece(tokens)])
            length += len(tokens)
            self._check_length(length, f"With document {len(documents):,}, the prompt")
        return self._prompt(documents, [*asked, *self._closing])

    def warm(self, texts: Iterable[str], salt: str | None = None) -> Usage:
        """Compute and store each text that isn't cached. They are read one at a time."""
        return self._warm(self._tokenized(texts), salt)

    def _tokenized(self, texts: Iterable[str]) -> Iterator[list[int]]:
        if isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Iterable):
            raise TypeError(f"`texts` is a list of strings, not {type(texts).__name__}.")
        for number, text in enumerate(texts, 1):
            tokens = self._tokenizer.paragraph(text, title := f"Document {number:,}")
            if not text.strip():
                raise ValueError(f"{title} is empty.")
            self._check_length(len(self._opening) + len(tokens), title)
            yield tokens
