"""`CachedLlama`: a `llama_cpp.Llama` that computes each prompt prefix once."""

import os
import warnings
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np
from llama_cpp import Llama

from cache_core import Budget, Cache
from cache_core.digests import Digests, file_state
from cache_core.stores.locations import Location
from text_cache.local.llama import changes, context, upstream
from text_cache.local.llama.fingerprint import MappedFiles, fingerprint, weight_files
from text_cache.local.llama.reuse import Reuse, SnapshotReuse, StateCodec, resident_tokens
from text_cache.local.llama.support import known_obstacle, try_reuse
from text_cache.local.runs import RUN_TOKENS, PrefixMatch, Run, Tokens, shared_length
from text_cache.local.storage import DAY, kv_location, open_kv_cache
from text_cache.local.usage import OnUsage, Usage, count_bypass, usage_reporter

GENERATE_ARGUMENTS = list(signature(Llama.generate).parameters)[2:]  # Those after the tokens.
NO_SALT_FITS = object()  # For resident KV that no request may go on from.


@dataclass
class Request:
    prompt: Tokens
    salt: str | None
    path: PrefixMatch | None = None  # Of a request whose KV is still to be stored.


class CachedLlama(upstream.AdjustableLlama):
    """A `llama_cpp.Llama` whose prefixes outlast other prompts and restarts, and are shared by processes.

    Completions, chats and `generate` also take `salt` and `on_usage`. Only calls with equal `salt` share a
    prefix. `on_usage` is called before the first new token, with `.cached_tokens`, `.computed_tokens` and
    `.divergence`. Like a `Llama`, it serves one request at a time.

    Args:
        model_path: A GGUF file. It is hashed now, unless `cache` remembers it.
        cache: A folder, "memory://" or "redis://…". Stored KV reveals the prompt, so the default is
            memory unless `PROMPT_CACHE_URL` is set.
        budget: Byte limits. By default a tenth of the memory, and 8 GB in a folder.
        ttl: Seconds that an unused prefix is kept, or 0 or None for no limit.
        options: Those of `Llama`.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str],
        *,
        cache: Location = None,
        budget: Budget | None = None,
        ttl: float | None = DAY,
        **options: Any,
    ) -> None:
        self._cache_options = {"cache": kv_location(cache), "budget": budget, "ttl": ttl}
        runs = open_kv_cache(StateCodec(), cache, budget, ttl)
        self._request: Request | None = None
        self._resident_salt: object = None
        self._evaluated = 0  # The KV of this many resident tokens is known to come from those tokens alone.
        self._obstacle: str | None = None
        files = weight_files(os.fspath(model_path), options.get("lora_path"))
        state, self._files = file_state(files), MappedFiles(files)
        is_token_by_token = options.get("n_batch") == 1
        if is_token_by_token:  # The context gets room for more, and `eval` still feeds it single tokens.
            options |= {"n_batch": context.SEQUENCES, "n_ubatch": 1}
        with context.usual_attention():
            super().__init__(os.fspath(model_path), **options)
        if is_token_by_token:
            self.n_batch = 1
        self._evaluated_ids = np.zeros(self.n_ctx(), np.int32)  # A caller may write to `input_ids`.
        changes.watch(self.ctx, self)
        self.cache: Cache[Run] = runs
        self._reuse: Reuse | str = "draft model" if self.draft_model else self._obstacle or "not tried"
        if not self._obstacle:
            self._reuse = self._try_out(files, Digests(kv_location(cache)))
            if file_state(files) != state:  # The hash may not be that of the loaded weights.
                self._reuse = "file changed while loading"

    def create_completion(
        self, *args: Any, salt: str | None = None, on_usage: OnUsage | None = None, **options: Any
    ) -> Any:
        """Run `Llama.create_completion` from the longest cached prefix."""
        generate = partial(self.generate, salt=_checked(salt), on_usage=usage_reporter(on_usage))
        return upstream.complete(self, generate, *args, **options)

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self.create_completion(*args, **options)

    def create_chat_completion(
        self, *args: Any, salt: str | None = None, on_usage: OnUsage | None = None, **options: Any
    ) -> Any:
        """Run `Llama.create_chat_completion` from the longest cached prefix.

        `on_usage` is called for each completion that the chat handler makes. Some make several for tools.
        """
        ours: dict[str, Any] = {"salt": _checked(salt), "on_usage": usage_reporter(on_usage)}
        self._switch_salt(salt)  # Now, because a handler may fill the context before it asks for tokens.
        view: Any = upstream.CallView(
            self,
            create_completion=partial(self.create_completion, **ours),
            generate=partial(self.generate, **ours),
        )
        return Llama.create_chat_completion(view, *args, **options)

    def generate(
        self,
        tokens: Sequence[int],
        *args: Any,
        salt: str | None = None,
        on_usage: OnUsage | None = None,
        **options: Any,
    ) -> Generator[int, Sequence[int] | None, None]:
        """Run `Llama.generate` from the longest cached prefix. Closing the generator stores the new KV."""
        report, tokens = usage_reporter(on_usage), list(tokens)
        steps = super().generate(tokens, *args, **options)
        resets = (dict(zip(GENERATE_ARGUMENTS, args, strict=False)) | options).get("reset", True)
        request = Request(np.array(tokens, np.int32), _checked(salt))
        usage = self._begin(request, resets)
        try:
            if request.path is not None and not isinstance(self._reuse, str):
                self._reuse.advance(self, request.prompt, request.path)
            report(usage)
            sent = None
            while True:
                try:
                    token = steps.send(sent)
                except StopIteration:
                    return
                sent = yield token
                if self._request is not request:  # It would go on from another prompt's KV.
                    raise RuntimeError(
                        "The model began another request before this one ended. "
                        "Finish each stream before starting the next."
                    )
        finally:
            if self._request is request:
                self._store()

    def eval(self, tokens: Sequence[int]) -> None:
        start = self.n_tokens
        self._evaluated = min(self._evaluated, start)
        super().eval(tokens)
        if self._evaluated == start:  # Otherwise something came in between, such as an image.
            self._evaluated = self.n_tokens
            self._evaluated_ids[start : self.n_tokens] = tokens

    def reset(self) -> None:
        self._store()
        self._evaluated = 0
        super().reset()

    def load_state(self, state: Any) -> None:
        """Load a state as `Llama` does. Nothing tells what computed it, so what follows it isn't stored."""
        self._store()
        super().load_state(state)

    def set_cache(self, cache: Any) -> None:
        """Ignore a cache of whole states, which would know nothing of salts."""
        if cache is not None:
            warnings.warn("CachedLlama ignores set_cache. Give it cache=FOLDER instead.", stacklevel=2)

    def close(self) -> None:
        """Wait until the store has every prefix, and free the model."""
        try:
            self._store()
            self.cache.flush()
        finally:
            self._request = None
            super().close()

    def __del__(self) -> None:
        if hasattr(self, "model_path"):  # Otherwise an argument was refused, and nothing was loaded.
            self._request = None
            super().close()

    def __getstate__(self) -> dict[str, Any]:
        self.cache.flush()
        return {**super().__getstate__(), **self._cache_options}

    def _adjust_context(self) -> None:
        self._obstacle = known_obstacle(self)
        if not self._obstacle:
            context.add_scratch_sequence(self)

    def _context_changed(self) -> None:
        """Stop reusing, because no key describes an adapter, a control vector or a shift from outside."""
        self._reuse, self._resident_salt = "changed context", NO_SALT_FITS

    def _kv_replaced(self, start: int) -> None:
        self._evaluated = min(self._evaluated, start)

    def _known_tokens(self) -> Tokens:
        """Return the resident tokens whose KV is known to come from those tokens alone."""
        tokens = resident_tokens(self)
        return tokens[: shared_length(tokens, self._evaluated_ids[: self._evaluated])]

    def _try_out(self, files: list[Path], digests: Digests) -> Reuse | str:
        layout = try_reuse(self)
        self.reset()
        if isinstance(layout, str):
            return layout
        reuse = SnapshotReuse if layout.snapshot_bytes else Reuse
        return reuse(self.cache, fingerprint(self, files, digests), layout)

    def _begin(self, request: Request, resets: bool) -> Usage:
        """Make the context ready for a request, and count it."""
        self._store()
        prompt, self._request = request.prompt, None
        if resets:
            self._switch_salt(request.salt)
        elif request.salt != self._resident_salt:
            self._resident_salt = NO_SALT_FITS if self.n_tokens else request.salt
        self._request = request
        if isinstance(self._reuse, str):
            return count_bypass(self.cache, self._reuse, len(prompt))
        self._evaluated = len(self._known_tokens())
        if reason := self._reason_to_bypass(prompt, resets):
            return count_bypass(self.cache, reason, len(prompt))
        try:
            if self.n_tokens > self._evaluated:
                context.truncate(self, self._evaluated)
            usage, path = self._reuse.restore(self, prompt, request.salt)
        except BaseException:  # Nothing may go on from half of what it needs.
            self.reset()
            raise
        if not usage.cached_tokens:
            self.reset()
        self._evaluated, request.path = self.n_tokens, path
        self._evaluated_ids[: self.n_tokens] = resident_tokens(self)
        return usage

    def _reason_to_bypass(self, prompt: Tokens, resets: bool) -> str | None:
        if not resets:
            return "reset=False"
        if not len(prompt):
            return "no prompt"
        if len(prompt) > self.n_ctx():
            return "beyond the context"
        shared = shared_length(resident_tokens(self), prompt)
        # A few tokens in common, such as a template's first, are no reason to stay on a foreign state.
        if shared > self._evaluated and (shared == self.n_tokens or shared >= RUN_TOKENS):
            return "multimodal" if hasattr(self.chat_handler, "clip_model_path") else "loaded state"
        return None

    def _switch_salt(self, salt: str | None) -> None:
        """Forget the KV of another salt, or the time of a request would tell what was asked before it."""
        if salt != self._resident_salt:
            self.reset()
            self._request, self._resident_salt = None, salt

    def _store(self) -> None:
        """Store the last request's prompt and answer, if that is still to be done."""
        request = self._request
        if request is None or request.path is None or isinstance(self._reuse, str):
            return
        tokens = self._known_tokens()
        agreeing = shared_length(tokens, request.prompt)
        if not agreeing:  # On a miss, the stock `generate` calls `reset` before it computes the prompt.
            return
        if self._files.were_overwritten():
            self._reuse, self._resident_salt = "file overwritten", NO_SALT_FITS
            return
        path, request.path = request.path, None
        self._reuse.store(
            self, tokens if agreeing == len(request.prompt) else tokens[:agreeing], request.salt, path
        )


def _checked(salt: str | None) -> str | None:
    if not isinstance(salt, str | None):
        raise TypeError(f"A salt is a string, not {type(salt).__name__}.")
    return salt
