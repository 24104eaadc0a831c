"""Telling the code that a model came with from hooks and patches, whose effect no key can describe."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from torch import nn

from text_cache.local.transformers import upstream
from text_cache.local.transformers.kv.linear import is_quicker_forward

# The libraries that stock models are made of, with their optional kernels and quantisers.
QUANTISERS = frozenset(
    {"bitsandbytes", "torchao", "optimum", "compressed_tensors", "hqq", "gptqmodel", "awq"}
)
_KERNELS = {"kernels", "flash_attn", "fla", "mamba_ssm", "causal_conv1d", "einops"}
_HELPERS = {"huggingface_hub", "numpy", "typing_extensions", "text_cache", *sys.stdlib_module_names}
_LIBRARIES = {"torch", "transformers", "peft", "accelerate", *QUANTISERS, *_KERNELS, *_HELPERS}
_LIBRARIES -= {"unittest", "__main__"}


def package_of(code: Any) -> str:
    return _home_of(code).partition(".")[0]


def is_from_library(code: Any, own_module: str = "") -> bool:
    return all(package_of(part) in _LIBRARIES or _home_of(part) == own_module for part in _layers_of(code))


def is_safe_hook(hook: Any) -> bool:
    return inspect.isfunction(hook) and (_home_of(hook), hook.__name__) in upstream.SAFE_HOOKS


def is_stock_forward(module: nn.Module, forward: Any) -> bool:
    """Tell whether a `forward` that was set on an instance computes what its class's does."""
    if inspect.ismethod(forward):
        return forward.__self__ is module and forward.__func__ is type(module).forward
    if is_quicker_forward(module, forward) or upstream.is_compiled_wrapper(module, forward):
        return True
    inner = upstream.forward_inside(module, forward)
    return inner is not None and is_stock_forward(module, inner)


def has_patched_method(kind: type) -> bool:
    """Tell whether a class's own namespace has a method that its author didn't put there."""
    family = {base.__name__ for base in kind.__mro__}
    for name, member in vars(kind).items():
        method = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        if name == "__init__" or isinstance(method, type) or not (callable(method) or name == "forward"):
            continue
        if not is_from_library(method, kind.__module__):
            return True
        *_, innermost = _layers_of(method)
        if name == "forward" and inspect.isfunction(innermost):
            owner = innermost.__code__.co_qualname.split(".")[-2:-1]
            is_decorator = owner in ([], ["<locals>"]) and is_from_library(innermost)
            if not is_decorator and not family.intersection(owner):
                return True
    return False


def has_patched_function(namespace: Mapping[str, Any]) -> bool:
    """Tell whether a library's file has a foreign function, such as a new `apply_rotary_pos_emb`."""
    functions = (value for value in namespace.values() if inspect.isfunction(value) or type(value) is partial)
    return not all(map(is_from_library, functions))


def _home_of(code: Any) -> str:
    """Name the module that defines the code. `functools.wraps` copies `__module__`, but not globals."""
    if inspect.isfunction(code):
        return str(code.__globals__.get("__name__"))
    return str((code if isinstance(code, type) else type(code)).__module__)


def _layers_of(code: Any) -> Iterator[Any]:
    """Yield a callable, and all that it wraps."""
    while code is not None:
        yield code
        if inspect.ismethod(code):
            code = code.__func__
        elif hasattr(type(code), "func") or type(code).__name__ == "partialmethod":
            code = code.func
        else:
            code = getattr(code, "__dict__", {}).get("__wrapped__")
