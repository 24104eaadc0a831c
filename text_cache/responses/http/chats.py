"""An exchange in Chat Completions, Responses or Messages."""

import json
from contextlib import suppress
from typing import Any

from text_cache.responses.answers import Answer
from text_cache.responses.http.breakpoints import is_openai_host, mark_for_anthropic, mark_for_openai
from text_cache.responses.http.echoes import without_private_echoes
from text_cache.responses.http.exchange import Exchange
from text_cache.responses.http.protocols import Protocol
from text_cache.responses.http.transcript import Transcript
from text_cache.responses.store import Hit
from text_cache.responses.usage import replayed_counts, token_counts, usage_of


class ChatExchange(Exchange):
    @property
    def _served_by(self) -> tuple[str, str]:
        return self.request.url.netloc.decode(), self.call.request.model

    def look_up(self) -> list[Hit] | None:
        return [hit] if (hit := self.store.get(self.call)) else None

    def replayed(self, hits: list[Hit]) -> bytes:
        return "".join(hits[0].response).encode() if self.is_stream else hits[0]._body

    def rewritten(self) -> dict[str, Any] | None:
        """Return the body with breakpoints for the provider's prompt cache."""
        wanted, url = self.settings.breakpoints, self.request.url
        is_anthropic = self.protocol is Protocol.MESSAGES
        if wanted is None:
            wanted = is_anthropic or is_openai_host(url.host)
        if not wanted or self._served_by in self.settings.refusing_breakpoints:
            return None
        body: dict[str, Any] = json.loads(self.request.content)
        try:
            (mark_for_anthropic if is_anthropic else mark_for_openai)(body, self.settings.salt)
        except (LookupError, TypeError, AttributeError):  # The provider will say what is wrong with it.
            return None
        return None if body == self.body else body

    def rewriting_was_refused(self, original_was_taken: bool) -> None:
        if original_was_taken:
            self.settings.refusing_breakpoints.add(self._served_by)

    def finish_body(self, content: bytes) -> bytes:
        with suppress(ValueError, RecursionError):
            if isinstance(body := json.loads(content), dict):
                self._finish(Answer.of(body), body, usage_of(body))
        return content

    def new_transcript(self) -> Transcript:
        choices = self.call.request.fields.get("n")
        return Transcript(choices if isinstance(choices, int) else 1)

    def finish_stream(self, transcript: Transcript, joiners: int) -> None:
        tokens = token_counts(transcript.usage)
        saved = joiners * sum(tokens.values()), joiners * tokens["output"]
        self.store.cache.count(replayed_counts(self.call.request.model, *saved))
        self._finish(transcript.answer, transcript.events, transcript.usage)

    def _finish(self, answer: Answer, response: Any, usage: Any) -> None:
        self.count_sent(usage)
        flaw = answer.flaw(self.body, self.store.endings) if answer.has_ended() else "failed"
        stored = response if flaw == "failed" or not self.stores else without_private_echoes(response)
        self.keep([(self.call, stored, usage)], flaw, response)
