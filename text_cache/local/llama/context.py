"""Cutting a range of KV out of a llama.cpp context, and putting one back.

llama.cpp saves and loads only whole sequences. So a range passes through a scratch sequence, which shares its
cells with the main one. The state of recurrent layers has no ranges, and is moved apart from the KV.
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
END = NOWHERE = -1
WHOLE, RECURRENT = 0, llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY  # Parts of a sequence.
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


def has_recurrent_layers(llama: Llama) -> bool:
    return bool(
        llama_cpp.llama_model_is_hybrid(llama.model) or llama_cpp.llama_model_is_recurrent(llama.model)
    )


def cut(llama: Llama, start: int, end: int) -> State:
    """Copy out the KV of these positions."""
    memory = llama_cpp.llama_get_memory(llama.ctx)
    with _scratch(llama) as no_state:
        llama_cpp.llama_memory_seq_cp(memory, MAIN, SCRATCH, start, end)
        if no_state is not None:
            _set(llama, no_state, SCRATCH, RECURRENT)
        return _get(llama, SCRATCH, WHOLE)


def append(llama: Llama, state: State, tokens: NDArray[np.int32]) -> bool:
    """Put the KV of `tokens` behind what the context holds. If it is rejected, nothing changes.

    A model with recurrent layers needs `resume` afterwards.
    """
    memory = llama_cpp.llama_get_memory(llama.ctx)
    start, end = llama.n_tokens, llama.n_tokens + len(tokens)
    # With no recurrent state, a hybrid's sequence tells only its first position, and Mamba's neither.
    spans = [(start, NOWHERE), (NOWHERE, NOWHERE)] if has_recurrent_layers(llama) else [(start, end - 1)]
    with _scratch(llama):
        if accepted := _set(llama, state, SCRATCH, WHOLE) and _span(llama, SCRATCH) in spans:
            llama_cpp.llama_memory_seq_cp(memory, SCRATCH, MAIN, start, end)
            llama.input_ids[start:end] = tokens
            upstream.set_length(llama, end)
    return accepted


def snapshot(llama: Llama) -> State:
    """Copy out the state of the recurrent layers."""
    return _get(llama, MAIN, RECURRENT)


def resume(llama: Llama, state: State) -> bool:
    """Put a snapshot behind the context's KV. If it is rejected, the context is to be emptied."""
    return _set(llama, state, MAIN, RECURRENT) and has_current_state(llama)


def has_current_state(llama: Llama) -> bool:
    """Tell whether the recurrent state is at the context's last token, and any KV reaches that far."""
    return _span(llama, MAIN) == (llama.n_tokens - 1, llama.n_tokens - 1)


def truncate(llama: Llama, length: int) -> None:
    """Keep the KV of the first tokens. Any recurrent state is dropped, since it can't be cut back."""
    with _scratch(llama) as no_state:
        if no_state is not None:
            _set(llama, no_state, MAIN, RECURRENT)
    llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(llama.ctx), MAIN, length, END)
    upstream.set_length(llama, length)


def erase(llama: Llama) -> None:
    """Empty the context, and overwrite its KV with zeros."""
    llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(llama.ctx), True)
    upstream.set_length(llama, 0)


def last_logits(llama: Llama) -> NDArray[np.float32]:
    logits = llama_cpp.llama_get_logits_ith(llama.ctx, -1)
    return np.ctypeslib.as_array(logits, (llama.n_vocab(),)).copy()


@contextmanager
def _scratch(llama: Llama) -> Iterator[State | None]:
    """Lend the scratch sequence, and give its empty recurrent state, with which another can be dropped."""
    memory = llama_cpp.llama_get_memory(llama.ctx)
    llama_cpp.llama_memory_seq_rm(memory, SCRATCH, 0, END)  # A caller may have left cells there.
    try:
        yield _get(llama, SCRATCH, RECURRENT) if has_recurrent_layers(llama) else None
    finally:
        llama_cpp.llama_memory_seq_rm(memory, SCRATCH, 0, END)


def _span(llama: Llama, sequence: int) -> tuple[int, int]:
    memory = llama_cpp.llama_get_memory(llama.ctx)
    first = llama_cpp.llama_memory_seq_pos_min(memory, sequence)
    return first, llama_cpp.llama_memory_seq_pos_max(memory, sequence)


def _get(llama: Llama, sequence: int, part: int) -> State:
    state = np.empty(llama_cpp.llama_state_seq_get_size_ext(llama.ctx, sequence, part), np.uint8)
    written = llama_cpp.llama_state_seq_get_data_ext(llama.ctx, _pointer(state), state.nbytes, sequence, part)
    return state[:written]


def _set(llama: Llama, state: State, sequence: int, part: int) -> bool:
    read = llama_cpp.llama_state_seq_set_data_ext(llama.ctx, _pointer(state), state.nbytes, sequence, part)
    return bool(read == state.nbytes)


def _pointer(state: State) -> "ctypes.Array[ctypes.c_uint8]":
    return (ctypes.c_uint8 * state.nbytes).from_address(state.ctypes.data)
