"""Chat with a transformers model, through `CachedLM`."""

import json
import queue
import secrets
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Self

import torch
import transformers
from torch import Tensor

from cache_core import Budget
from cache_core.stores.locations import Location
from text_cache.local.answering import EngineChat, Plan
from text_cache.local.chat_model import SHARED_SALT, ChatRequest, InvalidRequest, Json, Part, Text, Thought
from text_cache.local.messages import Message, Tools
from text_cache.local.replies import (
    PROBE_TOOLS,
    MarkReader,
    Marks,
    Reader,
    call_marks,
    is_probe,
    tool_calls,
    written_call,
)
from text_cache.local.transformers import upstream
from text_cache.local.transformers.kv import layers
from text_cache.local.transformers.lm import CachedLM
from text_cache.local.usage import Usage

# The request alone says how to sample, whatever the model's generation_config.json holds.
_PLAIN_DECODING = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}


class TransformersChat(EngineChat):
    advice = "A GGUF file that llama-server runs can do more: see docs/serving.md."

    def __init__(self, lm: CachedLM, name: str, context: int | None = None) -> None:
        self.lm, self.name, self.cache = lm, name, lm.cache
        self._tokenizer = tokenizer = lm.tokenizer
        if tokenizer is None or not tokenizer("a", add_special_tokens=False).input_ids:
            raise ValueError(f"The model {name!r} has no tokenizer. Save one beside it.")
        own = upstream.context_length(lm.model)
        if context and own and context > own:
            raise ValueError(f"The context of {name} is {own:,} tokens, so it can't be {context:,}.")
        self.context = context or own
        self.template = str(tokenizer.chat_template or "")
        added = tokenizer.added_tokens_decoder if self.template else {}  # Mistral's backend has neither.
        self.special_tokens = {token: entry.content for token, entry in added.items() if entry.special}
        self.vocabulary_size = lm.model.config.get_text_config().vocab_size
        ends = (lm.model.generation_config.eos_token_id, tokenizer.eos_token_id)
        self._ends = {t for end in ends if end is not None for t in torch.as_tensor(end).view(-1).tolist()}
        self._tokenising = threading.Lock()  # A call changes the tokenizer's settings while it runs.
        # `generate` pushes its tokens, so it needs a thread. Keeping one keeps torch's pool of threads.
        self._worker = ThreadPoolExecutor(1, "generate")

    @classmethod
    def load(
        cls,
        name: str,
        cache: Location,
        budget: Budget | None,
        ttl: float,
        device: str | None,
        dtype: str | None,
        context: int | None,
    ) -> Self:
        transformers.logging.set_verbosity_error()
        if not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
        try:
            place = torch.device(
                device or torch.accelerator.current_accelerator(check_available=True) or "cpu"
            )
            torch.empty(0, device=place)
        except (RuntimeError, AssertionError, ImportError) as error:
            raise ValueError(f"The device {device!r} can't be used here. Try --device cpu.") from error
        # Most CPUs are slow at the 16-bit types that models are saved in.
        dtype = dtype or ("float32" if place.type == "cpu" else "auto")
        lm = CachedLM.from_pretrained(name, cache=cache, budget=budget, ttl=ttl, dtype=dtype, device=place)
        return cls(lm, name, context)

    def reuse_shared_texts(self) -> None:
        engine = self.lm._engine
        with suppress(layers.Unsupported):  # Such a model runs uncached.
            engine.prefixes.shared_root = engine.session(SHARED_SALT).root

    def _count_tokens(self, text: str) -> int:
        with self._tokenising:
            return len(self._tokenizer(text, add_special_tokens=False).input_ids)

    def _apply_template(self, messages: list[Message], tools: Tools) -> str:
        apply = self._tokenizer.apply_chat_template
        return str(apply(messages, tools=tools, add_generation_prompt=True, tokenize=False))

    def _tokenise(self, messages: list[Message], tools: Tools) -> list[int]:
        with self._tokenising:
            if not self.template:
                return list(
                    self._tokenizer(self._render(messages, tools), split_special_tokens=True).input_ids
                )
            special = self.special_tokens.values()
            # transformers keeps values as text, but not keys. Its older versions keep neither.
            keeps_values = hasattr(self._tokenizer, "sanitize_control_tokens")
            for field, value in (("messages", messages), ("tools", tools)):
                exposed = "\n".join(_keys(value)) if keeps_values else json.dumps(value, ensure_ascii=False)
                if spelled := next((token for token in special if token in exposed), None):
                    raise InvalidRequest(
                        field, f"The special token {spelled} in {field} can't be kept as text."
                    )
            try:
                encoded = self._tokenizer.apply_chat_template(
                    messages, tools=tools, add_generation_prompt=True, sanitize_control_tokens=True
                )
            except ValueError as error:
                raise InvalidRequest(
                    "messages", f"The messages can't be tokenised as text: {error}"
                ) from error
        return list(encoded["input_ids"])

    @property
    def _reads_calls(self) -> bool:
        template = self._response_template
        return bool(self._call_marks or (template and "tool_calls" in template["fields"]))

    def _reader(self, messages: list[Message], tools: Tools) -> Reader:
        template = self._response_template
        if template and (not tools or "tool_calls" in template["fields"]):
            # The parser reads the start of the answer that the prompt has, which the messages must not sway.
            mark = secrets.token_hex(8)
            cue = self._render([*messages[:-1], messages[-1] | {"content": mark}], tools).rpartition(mark)[2]
            return _ParserReader(self._tokenizer, template, cue, tools)
        return MarkReader(self._render(messages, tools), self._thought_marks, self._call_marks, tools)

    @cached_property
    def _call_marks(self) -> Marks | None:
        return call_marks(written_call(self._render))

    @cached_property
    def _response_template(self) -> Json | None:
        """The model's own, or one that transformers keeps for a family whose calls are not plain JSON."""
        template: Json | None = getattr(self._tokenizer, "response_template", None)
        if not template and not self._call_marks and "probe" in (written := written_call(self._render)):
            # Models of one architecture write calls in different ways, so each template is tried.
            templates = upstream.known_response_templates()
            template = next((known for known in templates if self._reads(known, written)), None)
        if template and template["fields"].keys() <= {"content", "tool_calls"} and self._thought_marks:
            thoughts = {"open": self._thought_marks.opening, "close": self._thought_marks.closing}
            return template | {"fields": template["fields"] | {"reasoning_content": thoughts}}
        return template

    def _reads(self, template: Json, written: str) -> bool:
        reader = _ParserReader(self._tokenizer, template, "", PROBE_TOOLS)
        return is_probe([*reader.feed(written, False), *reader.end(False)])

    def _generate(
        self, plan: Plan, salt: str | None, cancelled: threading.Event
    ) -> Generator[Usage | int, None, None]:
        steps: queue.SimpleQueue[Usage | int | None] = queue.SimpleQueue()
        closed = threading.Event()

        def after_token(ids: Tensor, scores: Any, **_: Any) -> Tensor:
            steps.put(int(ids[0, -1]))
            return torch.tensor([closed.is_set() or cancelled.is_set()], device=ids.device)

        ids = torch.tensor([plan.prompt], device=self.lm.model.device)
        running = self._worker.submit(
            self.lm.generate,
            ids,
            attention_mask=torch.ones_like(ids),
            salt=salt,
            on_usage=steps.put,
            max_new_tokens=plan.max_tokens,
            eos_token_id=sorted(self._ends) or None,
            logits_processor=transformers.LogitsProcessorList([_Sampler(plan.request, len(plan.prompt))]),
            stopping_criteria=transformers.StoppingCriteriaList([after_token]),
            **_PLAIN_DECODING,
        )
        running.add_done_callback(lambda _: steps.put(None))
        try:
            while (step := steps.get()) is not None:
                yield step
        finally:
            closed.set()
            if not running.cancel():
                running.result()

    def _prefill(self, tokens: list[int], salt: str | None) -> Usage:
        done = self.lm.prefill(tokens, salt)
        return Usage(done.cached_tokens, done.computed_tokens, done.divergence)

    def _decoder(self) -> Callable[[int], str]:
        shown: list[int] = []  # The last piece's tokens, on which a leading space depends.
        waiting: list[int] = []

        def decode(token: int) -> str:
            waiting.append(token)
            with self._tokenising:
                before, after = (
                    self._tokenizer.decode(
                        tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
                    )
                    for tokens in (shown, shown + waiting)
                )
            if len(after) <= len(before) or after.endswith("\ufffd"):
                return ""
            shown[:], waiting[:] = waiting, []
            return str(after[len(before) :])

        return decode

    def _is_end(self, token: int) -> bool:
        return token in self._ends


class _Sampler:
    """Samples under greedy decoding, by adding Gumbel noise, so that a seed needs no global generator."""

    def __init__(self, request: ChatRequest, prompt_length: int) -> None:
        self._request, self._prompt_length = request, prompt_length
        seed = secrets.randbits(64) if request.seed is None else request.seed % 2**64
        self._chance = torch.Generator().manual_seed(seed)
        self._filters = []
        if request.top_k:
            self._filters.append(transformers.TopKLogitsWarper(request.top_k))
        if request.top_p < 1:
            self._filters.append(transformers.TopPLogitsWarper(request.top_p))
        if request.min_p:
            self._filters.append(transformers.MinPLogitsWarper(request.min_p))

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        request = self._request
        if bias := request.logit_bias:
            scores[0, list(bias)] += scores.new_tensor(list(bias.values()))
        if request.frequency_penalty or request.presence_penalty:
            seen, counts = ids[0, self._prompt_length :].unique(return_counts=True)
            scores[0, seen] -= request.frequency_penalty * counts + request.presence_penalty
        if not request.temperature:
            return scores
        scores = scores / max(request.temperature, 1e-4)
        for keep in self._filters:
            scores = keep(ids, scores)
        waits = torch.empty(scores.shape).exponential_(generator=self._chance).clamp_(min=1e-30)
        return scores - waits.log().to(scores.device)


class _ParserReader:
    """Reads an answer with transformers' response parser. What is no call of a known tool stays text."""

    def __init__(self, tokenizer: Any, template: Json, cue: str, tools: Tools) -> None:
        self._new_parser, self._tools = partial(tokenizer.get_response_parser, template, tools=tools), tools
        self._parser = self._new_parser(prefix=cue)
        self._unread = ""  # All since the last part that was passed on.

    def feed(self, piece: str, is_special: bool) -> Iterator[Part]:
        # An error loses all that the parser found in the same step, so steps are as short as can be.
        for step in [piece] if is_special else piece:
            self._unread += step
            for part in self._read(partial(self._parser.feed, step), is_cut_off=False):
                if not (is_special and part in (Text(piece), Thought(piece))):
                    yield part

    def end(self, is_cut_off: bool) -> Iterator[Part]:
        return self._read(lambda: self._parser.finalize()[1], is_cut_off)

    def _read(self, parse: Callable[[], list[Json]], is_cut_off: bool) -> Iterator[Part]:
        try:
            for event in parse():
                match event:
                    case {"type": "region_close", "field": "tool_calls", "value": value} if not is_cut_off:
                        if not (calls := tool_calls(value, self._tools)):
                            raise ValueError("The model called an unknown tool.")
                        self._unread = ""
                        yield from calls
                    case {"field": "tool_calls"}:
                        pass
                    case {"type": "region_chunk", "field": field, "text": text}:
                        self._unread = self._unread.rpartition(text)[2]
                        yield Text(text) if field == "content" else Thought(text)
                    case {"type": "region_close", "field": field} if field != "content":
                        self._unread = ""
                        yield Thought("")
        except (ValueError, KeyError, RecursionError):
            text, self._unread, self._parser = self._unread, "", self._new_parser(prefix="")
            if not is_cut_off:
                yield Text(text[:-1])
                yield from self.feed(text[-1:], False)  # The parser may have had to look past the call.


def _keys(value: object) -> Iterator[str]:
    keys: list[str] = []
    json.loads(json.dumps(value), object_hook=keys.extend)
    return iter(keys)
