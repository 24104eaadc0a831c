"""What a chat model is asked, what it yields, and what it refuses."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from cache_core import Cache

if TYPE_CHECKING:
    from text_cache.local.runs import Run
    from text_cache.local.usage import Usage

Json = Mapping[str, Any]
SHARED_SALT = "shared with all keys"  # That of `warm --share`.


@dataclass(frozen=True)
class ChatRequest:
    """The fields have the names, forms and defaults of OpenAI's; `top_k` and `min_p` are off at 0."""

    messages: Sequence[Json]
    tools: Sequence[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool = True
    response_format: Json | None = None
    stop: Sequence[str] = ()
    max_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # A JSON object.


@dataclass(frozen=True)
class Finish:
    reason: Literal["stop", "length", "tool_calls"]
    completion_tokens: int


class Unsupported(ValueError):
    """A field of the request is malformed, or this model can't honour it."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field, self.message = field, message


class ContextExceeded(ValueError):
    """The prompt leaves no room for an answer."""

    def __init__(self, length: int, context: int, unit: str = "tokens") -> None:
        super().__init__(
            f"The prompt has {length:,} {unit}, but the context is {context:,} tokens, answer included."
        )
        self.length, self.context = length, context


class ChatModel(ABC):
    name: str
    context: int | None
    cache: "Cache[Run]"

    @abstractmethod
    def reuse_shared_texts(self) -> None:
        """Let every salt start from what is stored under `SHARED_SALT`. The model must not change later."""

    @abstractmethod
    def check(self, request: ChatRequest) -> None:
        """Raise Unsupported or ContextExceeded without running the model. Any thread may call it."""

    @abstractmethod
    def stream(
        self, request: ChatRequest, salt: str | None = None, cancelled: threading.Event | None = None
    ) -> Generator["Usage | Text | ToolCall | Finish", None, None]:
        """Yield the Usage, the answer and a Finish, which is left out once `cancelled` is set.

        Closing the generator stops the model too. Streams take turns.
        """
