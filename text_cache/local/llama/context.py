"""Cutting a range of KV out of a llama.cpp context, and putting one back.

llama.cpp saves and loads only whole sequences. So a range passes through a scratch sequence, which shares its
cells with the main one.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

import llama_cpp
import numpy as np
from llama_cpp import Llama
from numpy.typing import NDArray

from text_cache.local.llama import upstream

MAIN, SCRATCH = 0, 1
SEQUENCES = 2  # llama.cpp aborts if a batch can't hold a token of each.
END = -1
NO_CELL_LISTS = "LLAMA_KV_ROWS_DISABLE"

State = NDArray[np.uint8]


def add_scratch_sequence(llama: Llama) -> None:
    """Ask for a context, not yet built, whose two sequences share all cells."""
    llama.context_params.n_seq_max = SEQUENCES
    llama.context_params.kv_unified = True


@contextmanager
def usual_attention() -> Iterator[None]:
    """Give a context that is built meanwhile the flash attention of a context with one sequence.

    With shared cells, llama.cpp reads them through a list for each sequence, and then can't divide a decoding
    step's keys between threads. Only this variable turns that off.
    """
    if NO_CELL_LISTS in os.environ:
        yield
        return
    os.environ[NO_CELL_LISTS] = "1"
    try:
        yield
    finally:
        os.environ.pop(NO_CELL_LISTS, None)


def cut(llama: Llama, start: int, end: int) -> State:
    """Copy out the KV of these positions."""
    memory = llama_cpp.llama_get_memory(llama.ctx)
    llama_cpp.llama_memory_seq_rm(memory, SCRATCH, 0, END)  # A caller may have left cells there.
    llama_cpp.llama_memory_seq_cp(memory, MAIN, SCRATCH, start, end)
    try:
        state = np.empty(llama_cpp.llama_state_seq_get_size(llama.ctx, SCRATCH), np.uint8)
        written = llama_cpp.llama_state_seq_get_data(llama.ctx, _pointer(state), state.nbytes, SCRATCH)
    finally:
        llama_cpp.llama_memory_seq_rm(memory, SCRATCH, 0, END)
    return state[:written]


def append(llama: Llama, state: State, tokens: NDArray[np.int32]) -> bool:
    """Put the KV of `tokens` behind what the context holds. If it is rejected, nothing changes."""
    memory = llama_cpp.llama_get_memory(llama.ctx)
    start, end = llama.n_tokens, llama.n_tokens + len(tokens)
    try:
        accepted: bool = (
            llama_cpp.llama_state_seq_set_data(llama.ctx, _pointer(state), state.nbytes, SCRATCH)
            == state.nbytes
            and llama_cpp.llama_memory_seq_pos_min(memory, SCRATCH) == start
            and llama_cpp.llama_memory_seq_pos_max(memory, SCRATCH) == end - 1
        )
        if accepted:
            llama_cpp.llama_memory_seq_cp(memory, SCRATCH, MAIN, start, end)
            llama.input_ids[start:end] = tokens
            upstream.set_length(llama, end)
    finally:
        llama_cpp.llama_memory_seq_rm(memory, SCRATCH, 0, END)
    return accepted


def truncate(llama: Llama, length: int) -> None:
    llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(llama.ctx), MAIN, length, END)
    upstream.set_length(llama, length)


def erase(llama: Llama) -> None:
    """Empty the context, and overwrite its KV with zeros."""
    llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(llama.ctx), True)
    upstream.set_length(llama, 0)


def last_logits(llama: Llama) -> NDArray[np.float32]:
    logits = llama_cpp.llama_get_logits_ith(llama.ctx, -1)
    return np.ctypeslib.as_array(logits, (llama.n_vocab(),)).copy()


def _pointer(state: State) -> "ctypes.Array[ctypes.c_uint8]":
    return (ctypes.c_uint8 * state.nbytes).from_address(state.ctypes.data)
