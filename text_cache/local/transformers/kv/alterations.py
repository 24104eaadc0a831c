"""How a model differs from the one that its config describes, apart from its weights.

Attributes are compared with those of a twin that is built from the config without weights, so an edit is
found even if it was made before wrapping. The differences go into the key, and an untouched model has none.
Foreign code may depend on anything, so it rules caching out. All that was read is watched, and is read again
only when some object in it has been replaced.
"""

import copy
import inspect
import logging
import operator
import sys
from collections.abc import Collection, Mapping
from enum import Enum
from functools import partial
from itertools import chain
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from text_cache.local.transformers import upstream
from text_cache.local.transformers.kv import patches

logger = logging.getLogger(__name__)

_VALUES = (bool, int, float, str, bytes, type(None), Enum, torch.dtype, torch.device, type, range, slice)


class Twin(NamedTuple):
    configuration: str
    modules: dict[str, nn.Module]


def twin_of(model: upstream.Model, known: Twin | None) -> Twin:
    base, configuration = upstream.base_of(model), upstream.configuration(model)
    if known and known.configuration == configuration:
        return known
    try:
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            twin = type(base)(copy.deepcopy(base.config))
    except Exception:  # A constructor may raise anything. Then every attribute counts as an edit.
        logger.debug("The model can't be built from its config.", exc_info=True)
        return Twin(configuration, {})
    return Twin(configuration, dict(twin.named_modules(remove_duplicate=False)))


class Alterations:
    """One reading of a model's hooks, methods and attributes."""

    def __init__(self, model: upstream.Model, twin: Twin) -> None:
        self.foreign_code = ""  # The reason to bypass the cache, if there is one.
        self.edits: list[str] = []
        self.tensors: list[tuple[str, Tensor]] = []  # Those that are neither parameters nor buffers.
        self._watched: list[Collection[Any]] = []
        self._contents: list[Any] = []
        self._configs: dict[int, str] = {}
        self._twin, self._base = twin.modules, upstream.base_of(model)
        self._kinds: set[type] = set()
        self._describe(self._base.config)
        self._read_hooks(upstream.global_forward_hooks())
        self._read(model, None)
        self._read_code(model)

    def is_current(self) -> bool:
        contents = list(chain.from_iterable(self._watched))
        return len(contents) == len(self._contents) and all(map(operator.is_, contents, self._contents))

    def _watch(self, container: Collection[Any]) -> None:
        live = container.values() if isinstance(container, dict | MappingProxyType) else container
        self._watched.append(live)
        self._contents += live

    def _read_hooks(self, registries: list[dict[int, Any]]) -> None:
        for hooks in registries:
            self._watch(hooks)
            if not all(map(patches.is_safe_hook, list(hooks.values()))):
                self.foreign_code = "forward hook"

    def _read(self, module: nn.Module, path: str | None) -> None:
        """Inspect one module. `path` is its place in the twin, or None in a wrapper or an adapter."""
        path = "" if module is self._base else path
        kind, children = type(module), upstream.children_of(module)
        self._kinds.add(kind)
        self._watch(vars(module))
        self._watch(children)
        self._read_hooks(upstream.forward_hooks(module))
        twin = None if path is None else self._twin.get(path)
        is_adapter = patches.package_of(kind) == "peft"
        if type(twin) is not kind:
            twin = None
            if self._twin and not patches.is_from_library(kind):
                self.foreign_code = "custom module"
        is_described_elsewhere = path is None or is_adapter or patches.package_of(kind) in patches.QUANTISERS
        for name, value in list(vars(module).items()):
            if name in upstream.BOOKKEEPING:
                continue
            if name == "forward":
                if not patches.is_stock_forward(module, value):
                    self.foreign_code = "patched method"
            elif inspect.isroutine(getattr(kind, name, None)):
                if not patches.is_from_library(value, kind.__module__):
                    self.foreign_code = "patched method"
            elif not is_described_elsewhere:
                self._compare(f"{path}.{name}", module, twin, name)
        for name, child in list(children.items()):
            if child is None:
                continue
            if is_adapter or path is None:
                self._read(child, path if name in upstream.ADAPTED_LAYERS else None)
            else:
                self._read(child, f"{path}.{name}".lstrip("."))

    def _compare(self, place: str, module: nn.Module, twin: nn.Module | None, name: str) -> None:
        value = vars(module)[name]
        if isinstance(module, PreTrainedModel) and name.startswith("_"):
            return  # Plans for loading and sharding.
        if twin is not None and not hasattr(twin, name):
            return  # A note that a library left, which the module's own code doesn't know.
        if isinstance(value, Tensor):
            self.tensors.append((name, value))
            return
        description = self._describe(value)
        if twin is None or description != self._describe(getattr(twin, name)):
            self.edits.append(f"{place}={description}")
            if callable(value) and not patches.is_from_library(value):
                self.foreign_code = "patched method"

    def _describe(self, value: Any) -> str:
        """Describe a value alike in every process, and watch whatever could change in place."""
        if isinstance(value, _VALUES):
            return repr(value)
        if isinstance(value, PreTrainedConfig):
            if id(value) not in self._configs:
                self._describe(vars(value))
                self._configs[id(value)] = upstream.settings_of(value)
            return self._configs[id(value)]
        if isinstance(value, dict | list | set):
            self._watch(value)
        if isinstance(value, Mapping):
            return repr(sorted((repr(key), self._describe(item)) for key, item in value.items()))
        if isinstance(value, list | tuple):
            return repr([self._describe(item) for item in value])
        if isinstance(value, set | frozenset):
            return repr(sorted(map(self._describe, value)))
        if isinstance(value, partial):
            return self._describe((value.func, value.args, value.keywords))
        if isinstance(value, np.generic | np.ndarray):
            return repr(value.tolist())
        named = value if inspect.isroutine(value) else type(value)
        return f"{getattr(named, '__module__', '')}.{named.__qualname__}"

    def _read_code(self, model: upstream.Model) -> None:
        kinds = {base for kind in self._kinds for base in kind.__mro__} - {object}
        files = {kind.__module__ for kind in kinds if kind.__module__.startswith("transformers.models.")}
        namespaces = [vars(sys.modules[name]) for name in (*files, "torch.nn.functional")]
        registries, attention = upstream.attention_functions(model)
        for namespace in (*map(vars, kinds), *namespaces, *registries):
            self._watch(namespace)
        if (
            any(map(patches.has_patched_method, kinds))
            or any(map(patches.has_patched_function, namespaces))
            or not patches.is_from_library(attention)
        ):
            self.foreign_code = "patched method"
