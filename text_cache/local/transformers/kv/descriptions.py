"""Describing attributes alike in every process, and noticing cheaply that one has been replaced."""

import inspect
import logging
import operator
import re
import threading
from collections.abc import Collection, Mapping
from enum import Enum
from functools import partial
from itertools import chain
from pathlib import PurePath
from types import MappingProxyType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from text_cache.local.transformers import upstream
from text_cache.local.transformers.kv import patches

_VALUES = (
    *(bool, int, float, complex, str, bytes, type(None), Enum, type, range, slice, PurePath, re.Pattern),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme),
)
# Modules are read where they are children, and packed weights are hashed through the state dict.
_NAMED_ONLY = (nn.Module, torch.ScriptObject, ModuleType, logging.Logger, type(threading.Lock()))
# Fields that don't shape KV, by their object's package: where an adapter came from, and a pass's leftovers.
_INCIDENTAL = {
    "peft": {"base_model_name_or_path", "revision", "auto_mapping", "inference_mode", "runtime_config"},
    "bitsandbytes": {"idx", "subB", "is_training"},
}


class Describer:
    """Describes values, and watches whatever in them could change in place."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []  # Those that it met, which a description only mentions.
        self.doubt = ""  # Why a description may not be whole.
        self._watched: list[Collection[Any]] = []
        self._contents: list[Any] = []
        self._objects: dict[int, str] = {}

    def watch(self, container: Collection[Any]) -> None:
        live = container.values() if isinstance(container, dict | MappingProxyType) else container
        self._watched.append(live)
        self._contents += live

    def is_current(self) -> bool:
        contents = list(chain.from_iterable(self._watched))
        return len(contents) == len(self._contents) and all(map(operator.is_, contents, self._contents))

    def describe(self, value: Any) -> str:
        if callable(value) and not isinstance(value, nn.Module) and not patches.is_from_library(value):
            self.doubt = "patched method"
        if isinstance(value, _VALUES):
            return repr(value)
        if isinstance(value, dict | list | set):
            self.watch(value)
        if isinstance(value, Mapping):
            return repr([(repr(key), self.describe(value[key])) for key in sorted(value, key=repr)])
        if isinstance(value, list | tuple):
            return repr([self.describe(item) for item in value])
        if isinstance(value, set | frozenset):
            return repr(sorted(map(self.describe, value)))
        if isinstance(value, partial):
            return self.describe((value.func, value.args, value.keywords))
        if isinstance(value, np.generic | np.ndarray):
            return repr(value.tolist())
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return "tensor" if type(value) in (Tensor, nn.Parameter) else self.describe_object(value)
        if inspect.isroutine(value):
            return f"{getattr(value, '__module__', '')}.{value.__qualname__}"
        return self.describe_object(value)

    def describe_object(self, value: Any) -> str:
        """Describe an object by its class and all its fields, but for those known not to matter."""
        name = f"{type(value).__module__}.{type(value).__qualname__}"
        if isinstance(value, _NAMED_ONLY):
            return name
        if not hasattr(value, "__dict__"):
            self.doubt = self.doubt or "unknown attribute"
            return name
        if id(value) not in self._objects:
            self._objects[id(value)] = name  # It may hold itself.
            self.watch(fields := vars(value))
            if isinstance(value, PreTrainedConfig):
                doubt = self.doubt
                self.describe(list(fields.values()))
                self.doubt, self._objects[id(value)] = doubt, upstream.settings_of(value)
            else:
                ignored = _INCIDENTAL.get(patches.package_of(value), ())
                self._objects[id(value)] += self.describe({n: fields[n] for n in fields if n not in ignored})
        return self._objects[id(value)]
