"""Tokens as text. `Llama.detokenize` garbles those of over 32 bytes, and an unknown id ends the process."""

import ctypes
from typing import Any

import llama_cpp


def has_texts(vocabulary: Any) -> bool:
    """Tell whether tokens have texts. To ask for one that doesn't also ends the process."""
    return bool(llama_cpp.llama_vocab_type(vocabulary) != llama_cpp.LLAMA_VOCAB_TYPE_NONE)


def piece(vocabulary: Any, token: int, special: bool = True) -> bytes:
    if not has_texts(vocabulary) or not 0 <= token < llama_cpp.llama_vocab_n_tokens(vocabulary):
        return b""
    size = len(llama_cpp.llama_vocab_get_text(vocabulary, token)) + 8
    buffer = ctypes.create_string_buffer(size)
    length = llama_cpp.llama_token_to_piece(vocabulary, token, buffer, size, 0, special)
    return buffer.raw[:length]


def text_of(vocabulary: Any, tokens: list[int]) -> str:
    return b"".join(piece(vocabulary, token) for token in tokens).decode(errors="replace")
