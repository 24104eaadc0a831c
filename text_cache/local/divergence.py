"""Where a prompt left a stored one, which is why the rest of it was computed."""

import os
from collections.abc import Callable
from functools import cached_property
from typing import Any

Decode = Callable[[list[int]], str]

SHOWN_TOKENS = 16  # On each side of the place.


class Divergence:
    """The first token at which a prompt differs from the stored prompt that shares most with it.

    `position` counts the tokens before it. `shared` is the text just before, and `prompt` and `stored` are
    how each goes on. Nothing is decoded until one is read. Without a tokenizer, the texts show token ids.
    """

    def __init__(
        self, position: int, shared: list[int], prompt: list[int], stored: list[int], decode: Decode | None
    ) -> None:
        self.position = position
        self._tokens, self._decode = (shared, shared + prompt, shared + stored), decode or _as_ids

    @property
    def shared(self) -> str:
        return self._texts[0]

    @property
    def prompt(self) -> str:
        return self._texts[1]

    @property
    def stored(self) -> str:
        return self._texts[2]

    @cached_property
    def _texts(self) -> tuple[str, str, str]:
        # Each side is decoded behind the shared tokens, because a token may be a part of a character.
        texts = [self._decode(tokens) for tokens in self._tokens]
        shared = os.path.commonprefix(texts)  # noqa: RUF071 (these are not paths)
        return shared, texts[1][len(shared) :], texts[2][len(shared) :]

    def __getstate__(self) -> dict[str, Any]:
        """A copy gets the texts, and not the tokenizer."""
        return {"position": self.position, "_texts": self._texts}

    def __str__(self) -> str:
        # With repr, so that a prompt can't break a log's line or drive a terminal.
        place = f"at token {self.position:,}, after {self.shared!r}" if self.position else "at its start"
        return f"The prompt left a stored one {place}: it has {self.prompt!r} in place of {self.stored!r}."

    def __repr__(self) -> str:
        texts = f"shared={self.shared!r}, prompt={self.prompt!r}, stored={self.stored!r}"
        return f"Divergence(position={self.position}, {texts})"


def _as_ids(tokens: list[int]) -> str:
    return "".join(f"[{token}]" for token in tokens)
