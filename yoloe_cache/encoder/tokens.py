"""CLIP's tokenizer."""

import importlib.util
import warnings
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from torch import Tensor

from yoloe_cache.vocabulary.names import quoted

CONTEXT_LENGTH = 77


@cache
def _tokenizer() -> Any:
    # The file stands alone. Importing its package would bring in timm and torchvision, and take seconds.
    package = importlib.util.find_spec("open_clip")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("Encoding a class name needs open-clip-torch. Install it with pip.")
    spec = importlib.util.spec_from_file_location(
        "_tokenizer", Path(package.origin).with_name("tokenizer.py")
    )
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.SimpleTokenizer()


def padded_tokens(names: Sequence[str]) -> Tensor:
    tokens: Tensor = _tokenizer()(list(names), CONTEXT_LENGTH)
    return tokens


def unpadded_tokens(names: Sequence[str], context_length: int) -> list[list[int]]:
    """Each name's tokens up to the first end token, which is where CLIP reads its result."""
    tokenizer = _tokenizer()
    start, end = tokenizer.sot_token_id, tokenizer.eot_token_id
    rows = ([start, *tokenizer.encode(name)[: context_length - 2], end] for name in names)
    return [row[: row.index(end) + 1] for row in rows]


@lru_cache(1024)
def _token_count(name: str) -> int:
    return len(_tokenizer().encode(name))


def warn_of_overlong(names: Sequence[str]) -> None:
    room = CONTEXT_LENGTH - 2
    # A token is at least a byte, so ordinary names don't load the tokenizer.
    suspects = (name for name in names if len(name.encode(errors="replace")) > room)
    if overlong := [name for name in suspects if _token_count(name) > room]:
        warnings.warn(
            f"{quoted(overlong)}: too long for the text encoder, which reads {CONTEXT_LENGTH} tokens and "
            "ignores the rest.",
            stacklevel=4,
        )
