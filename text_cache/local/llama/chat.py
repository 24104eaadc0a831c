"""Plain chat with a GGUF file, through `CachedLlama`."""

import codecs
import io
import re
import secrets
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterable
from contextlib import closing, redirect_stderr
from pathlib import Path
from typing import Any, Self

import llama_cpp
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

from cache_core import Budget
from cache_core.stores.locations import Location
from text_cache.local.answering import EngineChat, Plan
from text_cache.local.chat_model import SHARED_SALT, ChatRequest
from text_cache.local.llama.model import CachedLlama
from text_cache.local.llama.pieces import piece, text_of
from text_cache.local.messages import Message, Tools
from text_cache.local.usage import Usage

DEFAULT_CONTEXT = 8_192  # llama.cpp reserves all of it at once, and a model's own may take tens of GB.
_SEEDS = 2**32 - 1  # The next value asks llama.cpp for a random seed.
_SPECIAL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN


class LlamaChat(EngineChat):
    advice = "For more than plain chat, install llama-server: run `make llama`, or see docs/serving.md."

    def __init__(self, llm: CachedLlama, name: str, context: int) -> None:
        self.llm, self.name, self.context, self.cache = llm, name, context, llm.cache
        self.vocabulary_size = llm.n_vocab()
        self._vocabulary: Any = llama_cpp.llama_model_get_vocab(llm.model)
        self._turn = threading.Lock()
        ends = (llm.token_eos(), llm.token_bos())
        eos, bos = (text_of(self._vocabulary, [token]) for token in ends)
        self.template = llm.metadata.get("tokenizer.chat_template", "")
        self._formatter: Any = Jinja2ChatFormatter(self.template, eos, bos)
        self._start = [llm.token_bos()] if llama_cpp.llama_vocab_get_add_bos(self._vocabulary) else []
        self._special = self._tokens_with(_SPECIAL)
        self.special_tokens = {token: text for text, token in self._special.items()}
        self._spelling = _any_of(self._special)
        # Tags such as <tool_response> are no special tokens, but the template's own markup all the same.
        added = self._tokens_with(llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED)
        self._tag = _any_of(text for text in added if len(text.strip()) > 1 and text in self.template)

    @classmethod
    def load(
        cls,
        path: str,
        cache: Location,
        budget: Budget | None,
        ttl: float,
        device: str | None,
        context: int | None,
    ) -> Self:
        if not Path(path).is_file():
            raise ValueError(f"Can't load the model {path!r}: there is no such file.")
        if device not in (None, "cpu"):
            raise ValueError("llama.cpp uses the GPU that it was built for. Give --device cpu, or no device.")
        context = context or _default_context(path)
        is_on_gpu = device is None and llama_cpp.llama_supports_gpu_offload()
        llm = CachedLlama(
            path,
            n_ctx=context,
            n_gpu_layers=-1 if is_on_gpu else 0,
            # The CPU's kernel is slow for under 64 tokens, and a hit often leaves fewer than that.
            flash_attn=is_on_gpu,
            verbose=False,
            cache=cache,
            budget=budget,
            ttl=ttl,
        )
        return cls(llm, Path(path).name, context)

    def reuse_shared_texts(self) -> None:
        if not isinstance(reuse := self.llm._reuse, str):  # Otherwise the model runs uncached.
            reuse._prefixes.shared_root = reuse._root(SHARED_SALT)

    def _count_tokens(self, text: str) -> int:
        return len(self.llm.tokenize(text.encode(), add_bos=False, special=True))

    def _apply_template(self, messages: list[Message], tools: Tools) -> str:
        return str(self._formatter(messages=messages).prompt)

    def _tokenise(self, messages: list[Message], tools: Tools) -> list[int]:
        if not self.template:
            return list(self.llm.tokenize(self._render(messages, tools).encode()))
        tokens = self._templated_tokens(messages)
        # Some templates write the BOS token, and others leave it to the tokenizer.
        return tokens if tokens[:1] == self._start else self._start + tokens

    def _templated_tokens(self, messages: list[Message]) -> list[int]:
        # A mark inside each special token that the request spells hides it until the template has run.
        # llama.cpp finds tags even in plain text, so that is tokenised in two parts at a cut.
        mark, cut = secrets.token_hex(16), secrets.token_hex(16)
        messages = [_marked(m, self._tag, cut) if m["role"] in ("user", "tool") else m for m in messages]
        prompt = self._render(_marked(messages, self._spelling, mark), None)
        if mark not in prompt and cut not in prompt:
            return list(self.llm.tokenize(prompt.encode(), add_bos=False, special=True))
        tokens: list[int] = []
        for place, part in enumerate(self._spelling.split(prompt)):
            if place % 2:
                tokens.append(self._special[part])
            else:
                for text in part.replace(mark, "").split(cut):
                    tokens += self.llm.tokenize(text.encode(), add_bos=False)
        return tokens

    def _tokens_with(self, attributes: int) -> dict[str, int]:
        return {
            text: token
            for token in range(self.vocabulary_size)
            if llama_cpp.llama_vocab_get_attr(self._vocabulary, token) & attributes
            and (text := llama_cpp.llama_vocab_get_text(self._vocabulary, token).decode(errors="replace"))
        }

    def _generate(
        self, plan: Plan, salt: str | None, cancelled: threading.Event
    ) -> Generator[Usage | int, None, None]:
        request = plan.request
        usages: list[Usage] = []
        counts: Counter[int] = Counter()
        with self._turn:
            self.llm.set_seed(secrets.randbelow(_SEEDS) if request.seed is None else request.seed % _SEEDS)
            tokens: Any = self.llm.generate(
                plan.prompt,
                temp=request.temperature and max(request.temperature, 1e-4),
                top_k=request.top_k,
                top_p=request.top_p,
                min_p=request.min_p,
                logits_processor=_adjustments(request, counts),
                salt=salt,
                on_usage=usages.append,
            )
            with closing(tokens):
                for token in tokens:
                    if usages:
                        yield usages.pop()
                    counts[token] += 1
                    yield token

    def _prefill(self, tokens: list[int], salt: str | None) -> Usage:
        usages: list[Usage] = []
        with self._turn, closing(self.llm.generate(tokens, salt=salt, on_usage=usages.append)) as answer:
            next(answer)
        return usages[0]

    def _decoder(self) -> Callable[[int], str]:
        characters = codecs.getincrementaldecoder("utf-8")("replace")
        return lambda token: characters.decode(piece(self._vocabulary, token, special=False))

    def _is_end(self, token: int) -> bool:
        return bool(llama_cpp.llama_vocab_is_eog(self._vocabulary, token))


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    choices = "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))
    return re.compile(f"({choices or '(?!)'})")


def _marked(value: Any, spelling: re.Pattern[str], mark: str) -> Any:
    """Put the mark behind the first character of each match, in all the texts of a value."""
    if isinstance(value, str):
        return spelling.sub(lambda found: found[0][0] + mark + found[0][1:], value)
    if isinstance(value, dict):
        return {_marked(key, spelling, mark): _marked(item, spelling, mark) for key, item in value.items()}
    return [_marked(item, spelling, mark) for item in value] if isinstance(value, list | tuple) else value


def _default_context(path: str) -> int:
    # Without its weights, a model is said to have no context, and llama.cpp warns of that.
    with (
        redirect_stderr(io.StringIO()),
        closing(llama_cpp.Llama(path, vocab_only=True, verbose=False)) as header,
    ):
        trained = header.metadata.get(f"{header.metadata.get('general.architecture')}.context_length")
    return min(int(trained or DEFAULT_CONTEXT), DEFAULT_CONTEXT)


def _adjustments(request: ChatRequest, counts: Counter[int]) -> llama_cpp.LogitsProcessorList | None:
    """Penalise over the whole answer, as OpenAI does. llama.cpp's own penalties see only 64 tokens."""
    if not (request.logit_bias or request.frequency_penalty or request.presence_penalty):
        return None

    def adjust(_: Any, logits: Any) -> Any:
        for token, bias in request.logit_bias.items():
            logits[token] += bias
        for token, count in counts.items():
            logits[token] -= request.frequency_penalty * count + request.presence_penalty
        return logits

    return llama_cpp.LogitsProcessorList([adjust])
