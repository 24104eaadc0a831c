"""Reasoning that a model writes into the text of its answer."""

import re

_TAGS = ("think", "thinking", "thought", "thoughts", "reasoning", "reflection", "scratchpad", "seed:think")
_CLOSING_MARKS = {
    **{f"<{tag}>": f"</{tag}>" for tag in _TAGS},
    "[think]": "[/think]",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|start_thinking|>": "<|end_thinking|>",
    "<|channel|>analysis": "<|channel|>final<|message|>",
    "<|channel>thought": "<channel|>",
}
_FLAGS = re.IGNORECASE | re.ASCII
_OPENING = re.compile(rf"\s*({'|'.join(map(re.escape, _CLOSING_MARKS))})", _FLAGS)


def without_thoughts(text: str) -> str:
    """Return what follows the thoughts that open a text. A mark further on is part of the answer."""
    start = 0
    while opening := _OPENING.match(text, start):
        closing = re.compile(re.escape(_CLOSING_MARKS[opening[1].lower()]), _FLAGS).search(
            text, opening.end()
        )
        if not closing:
            return ""
        start = closing.end()
    if not start and "<think>" not in text:  # Some chat templates put the opening mark into the prompt.
        return text.split("</think>", 1)[-1]
    return text[start:]
