"""Noticing when a caller changes what a context computes or holds, through llama.cpp's C functions.

llama.cpp has no call that reads adapters or control vectors back. But ctypes reports each call to
the function's `errcheck`, under whatever name the function was imported.
"""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol
from weakref import WeakValueDictionary

import llama_cpp

from text_cache.local.llama.context import MAIN

SETTERS = (
    "llama_set_adapters_lora",
    "llama_set_adapter_cvec",
    "llama_set_causal_attn",
    "llama_set_warmup",  # It turns every expert on.
    "llama_opt_epoch",
    # These take the context's memory. KV that was moved still holds what came before its former place.
    "llama_memory_seq_add",
    "llama_memory_seq_div",
)

# These remove, copy or load KV. Given the other arguments, each rule tells from which position of the main
# sequence. Our own calls and those of `Llama` obey the same rules, so nothing has to tell them apart.
REPLACERS: dict[str, Callable[..., int | None]] = {
    "llama_memory_clear": lambda *_: 0,
    "llama_memory_seq_rm": lambda sequence, start, *_: start if sequence <= MAIN else None,
    "llama_memory_seq_cp": lambda _, target, *__: 0 if target == MAIN else None,  # It replaces a whole state.
    "llama_memory_seq_keep": lambda sequence, *_: None if sequence == MAIN else 0,
    "llama_state_set_data": lambda *_: 0,
    "llama_state_load_file": lambda *_: 0,
    "llama_state_seq_set_data": lambda _, __, target, *___: 0 if target <= MAIN else None,
    "llama_state_seq_set_data_ext": lambda _, __, target, *___: 0 if target <= MAIN else None,
    "llama_state_seq_load_file": lambda _, target, *__: 0 if target <= MAIN else None,
}


class Owner(Protocol):
    def _context_changed(self) -> None: ...

    def _kv_replaced(self, start: int) -> None: ...


_owners: WeakValueDictionary[int | None, Owner] = WeakValueDictionary()


def watch(context: int, owner: Owner) -> None:
    """Tell the owner of each later change to this context."""
    _owners[context] = _owners[llama_cpp.llama_get_memory(context)] = owner


def _owner_of(pointer: Any) -> Owner | None:
    return _owners.get(ctypes.cast(pointer, ctypes.c_void_p).value)


def _after_setting(result: Any, _: object, arguments: tuple[Any, ...]) -> Any:
    if owner := _owner_of(arguments[0]):
        owner._context_changed()
    return result


def _after_replacing(
    rule: Callable[..., int | None], result: Any, _: object, arguments: tuple[Any, ...]
) -> Any:
    if owner := _owner_of(arguments[0]):
        plain = (given.value if isinstance(given, ctypes.c_int32) else given for given in arguments[1:])
        if (start := rule(*plain)) is not None:
            owner._kv_replaced(max(start, 0))
    return result


for _name in SETTERS:
    getattr(llama_cpp, _name).errcheck = _after_setting
for _name, _rule in REPLACERS.items():
    getattr(llama_cpp, _name).errcheck = partial(_after_replacing, _rule)
