"""Noticing when a caller changes what a context computes, through llama.cpp's C functions.

llama.cpp has no call that reads adapters or control vectors back. But ctypes reports each call to
the function's `errcheck`, under whatever name the function was imported.
"""

import ctypes
from typing import Any, Protocol
from weakref import WeakValueDictionary

import llama_cpp

SETTERS = (
    "llama_set_adapters_lora",
    "llama_set_adapter_cvec",
    "llama_set_causal_attn",
    # These take the context's memory. KV that was moved still holds what came before its former place.
    "llama_memory_seq_add",
    "llama_memory_seq_div",
)


class Owner(Protocol):
    def _context_changed(self) -> None: ...


_owners: WeakValueDictionary[int | None, Owner] = WeakValueDictionary()


def watch(context: int, owner: Owner) -> None:
    """Tell the owner of each later change to this context."""
    _owners[context] = _owners[llama_cpp.llama_get_memory(context)] = owner


def _after_call(result: Any, _: object, arguments: tuple[Any, ...]) -> Any:
    if owner := _owners.get(ctypes.cast(arguments[0], ctypes.c_void_p).value):
        owner._context_changed()
    return result


for _name in SETTERS:
    getattr(llama_cpp, _name).errcheck = _after_call
