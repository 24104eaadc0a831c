"""The providers' words for why an answer ended. Only those listed as good or cut off can be stored."""

import re

GOOD = frozenset(
    {
        *("stop", "stop_sequence", "end", "end_turn", "eos", "eos_token", "complete", "completed"),
        *("tool_calls", "tool_call", "tool_use", "function_call", "pause_turn", "compaction"),
    }
)
CUT_OFF = frozenset(
    {
        *("length", "model_length", "max_tokens", "max_output_tokens", "max_messages"),
        "model_context_window_exceeded",
    }
)
# Any other ending is a miss. These two lists only give it a plainer reason.
FILTERED = frozenset(
    {
        *("content_filter", "content_filtered", "refusal", "guardrail_intervened", "sensitive", "safety"),
        *("recitation", "blocklist", "prohibited_content", "spii"),
    }
)
FAILED = frozenset(
    {
        *("error", "failed", "abort", "cancelled", "queued", "in_progress", "insufficient_system_resource"),
        *("schema_enforcement_failed", "server_timeout", "reasoning_deadline_exceeded", "steered"),
        *("network_error", "function_call_filter", "malformed_function_call"),
    }
)
KNOWN = GOOD | CUT_OFF | FILTERED | FAILED

MAX_NAME_CHARACTERS = 40
MAX_NAMED_ENDINGS = 32  # In one process. Each becomes a counter, and a server may put an id in its endings.
_named: set[str] = set()


def normalized(ending: object) -> str:
    """Return the ending in lower case, and a bad one without its detail: `content_filter: RECITATION`."""
    word = str(ending).strip().lower()
    head = word.partition(":")[0]
    return head if head in FILTERED or head in FAILED else word


def unknown_ending(ending: str) -> str:
    """Return a reason that names the ending, and is fit to be a counter's name."""
    name = re.sub(r"[^ -~]", "?", ending[:MAX_NAME_CHARACTERS])
    if len(_named) < MAX_NAMED_ENDINGS:
        _named.add(name)
    return f"unknown ending: {name if name in _named else '(others)'}"
