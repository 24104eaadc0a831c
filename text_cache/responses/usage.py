"""Reading providers' usage fields, and what replays and the providers' prompt caching saved."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

SENT_INPUT = tuple(f": sent_{kind}_tokens" for kind in ("uncached", "read", "written", "written_1h"))
UNMEASURED = "calls_without_usage"


@dataclass(frozen=True)
class Prices:
    """The price of a token, in any unit. The defaults are multiples of an uncached input token's.

    Without `output`, an output token costs as much as an uncached one.
    """

    uncached: float = 1.0
    read: float = 0.1
    written: float = 1.25
    written_1h: float = 2.0
    output: float | None = None

    def of_kind(self, kind: str) -> float:
        price: float | None = getattr(self, kind)
        return self.uncached if price is None else price


@dataclass(frozen=True)
class Savings:
    """The bill, beside the bill if every request had been sent and no prompt had been cached."""

    cost: float
    cost_without_caching: float
    unmeasured_calls: int  # They reported no usage, so they and their replays are in neither.
    read: int  # These three are the input tokens that were sent, by how the provider billed them.
    written: int
    uncached: int

    @property
    def saved(self) -> float:
        return self.cost_without_caching - self.cost

    @property
    def share(self) -> float:
        """The share of the bill that was saved is negative while writes have not paid off."""
        return 1 - self.cost / self.cost_without_caching if self.cost_without_caching else 0.0

    @classmethod
    def of(cls, counters: Mapping[str, int], prices: Prices | Mapping[str, Prices]) -> Self:
        cost = without = 0.0
        sent: Counter[str] = Counter()
        for name, count in counters.items():
            model, separator, counted = str(name).rpartition(": ")
            if not (separator and counted.endswith("_tokens") and count):
                continue
            way, kind = counted.removesuffix("_tokens").split("_", 1)
            price = prices if isinstance(prices, Prices) else prices.get(model, prices.get("*"))
            if price is None:
                raise ValueError(
                    f'The model {model!r} has no price. Give it one, or price all others as "*".'
                )
            if way == "sent":
                cost += count * price.of_kind(kind)
                sent[kind] += count
            without += count * price.of_kind("output" if kind == "output" else "uncached")
        written = sent["written"] + sent["written_1h"]
        return cls(cost, without, counters.get(UNMEASURED, 0), sent["read"], written, sent["uncached"])


def token_counts(usage: Any) -> dict[str, int]:
    """Count tokens by their price. OpenAI's input total includes the cached ones, and Anthropic's doesn't."""
    details = _field(usage, "prompt_tokens_details") or _field(usage, "input_tokens_details")
    read, written = _count(details, "cached_tokens"), _count(details, "cache_write_tokens")
    for_an_hour = _count(_field(usage, "cache_creation"), "ephemeral_1h_input_tokens")
    return {
        "uncached": (_count(usage, "prompt_tokens") or _count(usage, "input_tokens")) - read - written,
        "read": read + _count(usage, "cache_read_input_tokens"),
        "written": written + _count(usage, "cache_creation_input_tokens") - for_an_hour,
        "written_1h": for_an_hour,
        "output": _count(usage, "completion_tokens") or _count(usage, "output_tokens"),
    }


def usage_of(response: Any) -> Any:
    return _field(response, "usage")


def sent_counts(model: str, usage: Any) -> dict[str, int]:
    """Count tokens for each model apart, since their prices differ a hundredfold."""
    counts = {f"{model}: sent_{kind}_tokens": count for kind, count in token_counts(usage).items() if count}
    return counts or {UNMEASURED: 1}


def replayed_counts(model: str, tokens: int, output_tokens: int) -> dict[str, int]:
    parts = {"input": tokens - output_tokens, "output": output_tokens}
    return {"tokens_saved": tokens} | {
        f"{model}: replayed_{kind}_tokens": n for kind, n in parts.items() if n
    }


def _field(data: Any, name: str) -> Any:
    return data.get(name) if isinstance(data, dict) else None


def _count(data: Any, name: str) -> int:
    value = _field(data, name)
    return value if isinstance(value, int) and 0 <= value < 2**40 else 0
