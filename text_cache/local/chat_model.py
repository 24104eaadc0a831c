"""What a chat model is asked, what it yields, and what it refuses."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from cache_core import Cache

if TYPE_CHECKING:
    from text_cache.local.runs import Run
    from text_cache.local.usage import Usage

Json = dict[str, Any]
SHARED_SALT = "shared with all keys"  # That of `warm --share`.


class ChatRequest(msgspec.Struct, frozen=True):
    """The fields have the names, forms and defaults of OpenAI's; `top_k` and `min_p` are off at 0."""

    messages: list[Any]
    tools: tuple[Any, ...] = ()
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = msgspec.field(default_factory=dict)
    split_thoughts: bool = False  # Otherwise an answer without tools is all `Text`, as the model wrote it.


class Text(msgspec.Struct, frozen=True):
    text: str


class Thought(msgspec.Struct, frozen=True):
    text: str


class ToolCall(msgspec.Struct, frozen=True):
    id: str
    name: str
    arguments: str  # A JSON object.


class Finish(msgspec.Struct, frozen=True):
    reason: Literal["stop", "length", "tool_calls"]
    completion_tokens: int


Part = Text | Thought | ToolCall


class InvalidRequest(ValueError):
    """A field of the request is malformed, or doesn't suit the model. `code` is as in OpenAI's errors."""

    code = "invalid_value"

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


class Unsupported(InvalidRequest):
    """A field asks for more than this engine does."""

    code = "unsupported_value"


class ContextExceeded(InvalidRequest):
    """The prompt leaves no room for an answer."""

    code = "context_length_exceeded"

    def __init__(self, length: int, context: int, unit: str = "tokens") -> None:
        message = f"The prompt has {length:,} {unit}, but the context is {context:,} tokens, answer included."
        super().__init__("messages", message)


class ChatModel(ABC):
    name: str
    context: int | None
    cache: "Cache[Run]"
    advice: str  # Where to get what is `Unsupported`.

    @abstractmethod
    def reuse_shared_texts(self) -> None:
        """Let every salt start from what is stored under `SHARED_SALT`. The model must not change later."""

    @abstractmethod
    def check(self, request: ChatRequest) -> None:
        """Raise InvalidRequest without running the model. Any thread may call it."""

    @abstractmethod
    def stream(
        self, request: ChatRequest, salt: str | None = None, cancelled: threading.Event | None = None
    ) -> Generator["Usage | Part | Finish", None, None]:
        """Yield the Usage, the answer and a Finish, which is left out once `cancelled` is set.

        Closing the generator stops the model too. Streams take turns.
        """
