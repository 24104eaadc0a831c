"""How a model differs from the one that its config describes, apart from its weights.

Attributes are compared with those of a twin that is built from the config without weights, so an edit is
found even if it was made before wrapping. The differences go into the key, and an untouched model has none.
Adapters and quantised layers have no twin, so all their attributes go into it. Foreign code may depend on
anything, so it rules caching out. All that was read is watched, and is read again only when some object in it
has been replaced.
"""

import copy
import inspect
import logging
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from text_cache.local.transformers import upstream
from text_cache.local.transformers.kv import patches
from text_cache.local.transformers.kv.descriptions import Describer

logger = logging.getLogger(__name__)

# What peft's wrappers rewrite in `generate`, and accelerate's hook, which is judged with `forward`.
_INCIDENTAL = ("prepare_inputs_for_generation", "_hf_hook", "_old_forward")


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
        self.settings: list[str] = []  # Of adapters, wrappers and quantised layers.
        self.tensors: list[tuple[str, Tensor]] = []  # Those that are neither parameters nor buffers.
        self._own, self._stock = Describer(), Describer()
        self._twin, self._base = twin.modules, upstream.base_of(model)
        self._kinds: set[type] = set()
        self._own.describe(self._base.config)
        self._read_hooks(upstream.global_forward_hooks())
        self._read(model, None)
        self._read_code(model)

    def is_current(self) -> bool:
        return self._own.is_current()

    def _read_hooks(self, registries: list[dict[int, Any]]) -> None:
        for hooks in registries:
            self._own.watch(hooks)
            if not all(map(patches.is_safe_hook, list(hooks.values()))):
                self.foreign_code = "forward hook"

    def _read(self, module: nn.Module, path: str | None) -> None:
        """Inspect one module. `path` is its place in the twin, or None in a wrapper or an adapter."""
        path = "" if module is self._base else path
        kind, children = type(module), upstream.children_of(module)
        self._kinds.add(kind)
        for container in (vars(module), children, vars(module)["_parameters"]):
            self._own.watch(container)
        self._read_hooks(upstream.forward_hooks(module))
        twin = None if path is None else self._twin.get(path)
        is_adapter = patches.package_of(kind) == "peft"
        if type(twin) is not kind:
            twin = None
            if self._twin and not patches.is_from_library(kind):
                self.foreign_code = "custom module"
        has_no_twin = path is None or is_adapter or patches.package_of(kind) in patches.QUANTISERS
        is_compiler = upstream.is_compiled_wrapper(module, vars(module).get("forward"))
        for name, value in list(vars(module).items()):
            if name in upstream.BOOKKEEPING:
                continue
            if name == "forward":
                if not patches.is_stock_forward(module, value):
                    self.foreign_code = "patched method"
            elif inspect.isroutine(getattr(kind, name, None)):
                if not patches.is_from_library(value, kind.__module__):
                    self.foreign_code = "patched method"
            elif not has_no_twin:
                self._compare(f"{path}.{name}", module, twin, name)
            elif not (is_compiler or name in _INCIDENTAL):
                self.settings.append(f"{path}.{name}={self._describe(name, value)}")
        if has_no_twin and not is_compiler:  # They tell which weights belong to which adapter.
            self.settings.append(repr(list(children)))
        for name, tensor in upstream.contents(module)[1]:
            if tensor is not None and type(tensor) not in (Tensor, nn.Parameter):
                self._read_quantised(f"{path}.{name}", tensor)
        for name, child in list(children.items()):
            if child is None:
                continue
            if is_adapter or path is None:
                self._read(child, path if name in upstream.ADAPTED_LAYERS else None)
            else:
                self._read(child, f"{path}.{name}".lstrip("."))

    def _read_quantised(self, place: str, weight: Any) -> None:
        """Describe what a weight holds beside the parts that are read with the other weights."""
        parts = weight.__tensor_flatten__()[0] if hasattr(weight, "__tensor_flatten__") else ()
        self._own.watch(vars(weight))
        fields = {name: value for name, value in vars(weight).items() if name not in parts}
        self.settings.append(f"{place}={self._describe(place, fields)}")

    def _compare(self, place: str, module: nn.Module, twin: nn.Module | None, name: str) -> None:
        value = vars(module)[name]
        if isinstance(module, PreTrainedModel) and name.startswith("_"):
            return  # Plans for loading and sharding.
        if twin is not None and not hasattr(twin, name):
            return  # A note that a library left, which the module's own code doesn't know.
        foreign_code, description = self.foreign_code, self._describe(name, value)
        if twin is not None and description == self._stock.describe(getattr(twin, name)):
            self.foreign_code = foreign_code  # It came with the model.
        elif not isinstance(value, Tensor):
            self.edits.append(f"{place}={description}")

    def _describe(self, name: str, value: Any) -> str:
        self._own.doubt, self._own.tensors = "", []
        description = self._own.describe(value)
        self.foreign_code = self._own.doubt or self.foreign_code
        self.tensors += [(name, tensor) for tensor in self._own.tensors]
        return description

    def _read_code(self, model: upstream.Model) -> None:
        kinds = {base for kind in self._kinds for base in kind.__mro__} - {object}
        files = {kind.__module__ for kind in kinds if kind.__module__.startswith("transformers.models.")}
        namespaces = [vars(sys.modules[name]) for name in (*files, "torch.nn.functional")]
        registries, attention = upstream.attention_functions(model)
        for namespace in (*map(vars, kinds), *namespaces, *registries):
            self._own.watch(namespace)
        if (
            any(map(patches.has_patched_method, kinds))
            or any(map(patches.has_patched_function, namespaces))
            or not patches.is_from_library(attention)
        ):
            self.foreign_code = "patched method"
