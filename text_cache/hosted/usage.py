"""Reading providers' usage fields, and what their prompt caching saved."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Prices:
    """The price of an input token, in any unit. The defaults are multiples of an uncached one."""

    uncached: float = 1.0
    read: float = 0.1
    written: float = 1.25
    written_1h: float = 2.0


@dataclass(frozen=True)
class ProviderUsage:
    read: int
    written: int
    uncached: int
    cost: float
    cost_without_caching: float

    @property
    def saving(self) -> float:
        """As a share. It is negative while writes have not paid off."""
        return 1 - self.cost / self.cost_without_caching if self.cost_without_caching else 0.0

    @classmethod
    def of(cls, counters: Mapping[str, int], prices: Prices) -> Self:
        tokens = {kind: counters.get(f"provider_{kind}_tokens", 0) for kind in vars(prices)}
        cost = sum(count * getattr(prices, kind) for kind, count in tokens.items())
        written = tokens["written"] + tokens["written_1h"]
        return cls(tokens["read"], written, tokens["uncached"], cost, sum(tokens.values()) * prices.uncached)


def input_counts(usage: Any) -> dict[str, int]:
    """Anthropic's input total leaves out what was read or written, and OpenAI's includes it."""
    details = _field(usage, "prompt_tokens_details") or _field(usage, "input_tokens_details")
    read, written = _count(details, "cached_tokens"), _count(details, "cache_write_tokens")
    uncached = (_count(usage, "prompt_tokens") or _count(usage, "input_tokens")) - read - written
    for_an_hour = _count(_field(usage, "cache_creation"), "ephemeral_1h_input_tokens")
    return {
        "provider_read_tokens": read + _count(usage, "cache_read_input_tokens"),
        "provider_written_tokens": written + _count(usage, "cache_creation_input_tokens") - for_an_hour,
        "provider_written_1h_tokens": for_an_hour,
        "provider_uncached_tokens": uncached,
    }


def billed_tokens(response: Any) -> int:
    usage = _field(response, "usage")
    return sum(input_counts(usage).values()) + (
        _count(usage, "completion_tokens") or _count(usage, "output_tokens")
    )


def _field(data: Any, name: str) -> Any:
    return data.get(name) if isinstance(data, dict) else None


def _count(data: Any, name: str) -> int:
    value = _field(data, name)
    return value if isinstance(value, int) and 0 <= value < 2**40 else 0
