"""Identifying a model by content, and noticing within milliseconds that it has changed.

Each request reads a `ModelState`: every tensor's pointer, version and a few of its values, and its
`Alterations`. Only tensors that differ there are hashed again. The values are needed because `weight.data +=`
and fused optimisers change neither pointer nor version, and inference tensors have no version.

Such an edit can miss those few values. So small tensors, and any that were once edited so, are read whole for
each request, and `verify` reads all of them before KV is stored.
"""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cache_core import make_key
from cache_core.budget import MB
from cache_core.forks import ForkSafeLock
from text_cache.local.transformers import upstream
from text_cache.local.transformers.kv.alterations import Alterations, Twin, twin_of
from text_cache.local.transformers.kv.checksums import checksum, checksums, is_transposed
from text_cache.local.transformers.kv.layers import Unsupported

SAMPLES_PER_TENSOR = 16
WATCHED_BYTES = 2 * MB  # Of the smallest tensors, such as norms, biases and buffers.

# Given a description of some tensors and a way to compute their digests, returns those digests.
Remember = Callable[[str, Callable[[], str]], str]
# A tensor's pointer, version, strides, dtype and shape. Transposing a square one changes only its strides.
Metadata = tuple[int, int, tuple[int, ...], torch.dtype, torch.Size]


class Fingerprint(NamedTuple):
    digest: str  # Of all that shapes the KV.
    structure: str  # Of all but the numbers, with the devices. Equal structures need one self-check.
    foreign_code: str  # What the digest can't describe, such as a hook. Empty if there is none.


class ModelState(NamedTuple):
    modules: list[type]
    metadata: list[Metadata]
    samples: list[bytes]
    precision: str
    alterations: Alterations


class Hashed(NamedTuple):
    digest: str
    checksum: str  # Of the same content.


class Verdict(Enum):
    UNCHANGED = auto()
    CHANGED = auto()  # Since the request began.
    EDITED_QUIETLY = auto()  # At any time since the weights were last read.


class Fingerprinter:
    def __init__(self, model: nn.Module, remember: Remember | None = None) -> None:
        self._model = model
        self._remember = remember
        self._ignored = upstream.buffers_that_follow_length(model)
        self._lock = ForkSafeLock()
        self._digests: dict[tuple[Metadata, bytes], Hashed] = {}
        self._hashed: list[Hashed] = []  # Of the latest state's tensors, in order.
        self._watched: list[int] = []
        self._edited: set[int] = set()  # The pointers of tensors that were once edited quietly.
        self._latest: tuple[ModelState, Fingerprint] | None = None
        self._disproved = ""  # The last digest that `verify` found untrue.
        self._twin: Twin | None = None
        self._alterations: Alterations | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy's tensors lie elsewhere, so it hashes them anew."""
        return (
            vars(self) | {"_digests": {}} | dict.fromkeys(("_latest", "_remember", "_twin", "_alterations"))
        )

    def forget(self) -> None:
        """Read the whole model again."""
        with self._lock:
            self._alterations = None
        with suppress(Unsupported):
            self.verify(self.identify())

    @property
    def watches_every_tensor(self) -> bool:
        """Tell whether `verify` is as quick as `identify`."""
        return len(self._watched) == len(self._hashed)

    def identify(self) -> Fingerprint:
        with self._lock:
            return self._identify()[0]

    def verify(self, identity: Fingerprint) -> Verdict:
        """Read every weight, to tell whether the model still has this fingerprint."""
        with self._lock:
            current, tensors = self._identify()
            hashed = self._hashed
        if identity.digest == self._disproved and current != identity:
            return Verdict.EDITED_QUIETLY  # A request beside this one has found it.
        if current != identity or (self._ignored and not upstream.has_original_frequencies(self._model)):
            return Verdict.CHANGED
        found = checksums(tensors)  # Without the lock, which other requests' first tokens need.
        edited = [t for t, was, now in zip(tensors, hashed, found, strict=True) if was.checksum != now]
        if not edited:
            return Verdict.UNCHANGED
        with self._lock:
            self._distrust(edited)
            self._disproved = identity.digest
        return Verdict.EDITED_QUIETLY

    @torch.no_grad()
    def _identify(self) -> tuple[Fingerprint, list[Tensor]]:
        remember, self._remember = self._remember, None  # It vouches only for the weights as loaded.
        state, names, tensors = self._read_state()
        while True:
            if self._latest is None or self._latest[0] != state:
                self._latest = state, self._fingerprint(state, names, tensors, remember)
            edited = [tensors[i] for i in self._watched if checksum(tensors[i]) != self._hashed[i].checksum]
            if not edited:
                return self._latest[1], tensors
            self._distrust(edited)
            remember = None

    def _distrust(self, edited: list[Tensor]) -> None:
        pointers = {tensor.data_ptr() for tensor in edited}
        self._edited |= pointers
        self._digests = {key: hashed for key, hashed in self._digests.items() if key[0][0] not in pointers}
        self._latest = None

    def _read_alterations(self) -> Alterations:
        if self._alterations is None or not self._alterations.is_current():
            self._twin = twin_of(self._model, self._twin)
            self._ignored = upstream.buffers_that_follow_length(self._model)
            self._alterations = Alterations(self._model, self._twin)
        return self._alterations

    def _read_state(self) -> tuple[ModelState, list[str], list[Tensor]]:
        alterations = self._read_alterations()
        modules, named = [self._model], []
        for module in modules:  # It grows. `Module.parameters` takes several times as long.
            if module.training:
                raise Unsupported("training mode")
            children, own = upstream.contents(module)
            modules += children
            named += own
        names, tensors = [], []
        for name, tensor in (*named, *alterations.tensors):
            if tensor is not None and not (name.endswith(self._ignored) and "original" not in name):
                for part in (tensor,) if type(tensor) in _PLAIN else _tensors_in(tensor):
                    names.append(name)
                    tensors.append(part)
        metadata = [(t.data_ptr(), upstream.version_of(t), t.stride(), t.dtype, t.shape) for t in tensors]
        kinds = [type(module) for module in modules]
        state = ModelState(kinds, metadata, _samples(tensors), upstream.precision(), alterations)
        return state, names, tensors

    def _fingerprint(
        self, state: ModelState, names: list[str], tensors: list[Tensor], remember: Remember | None
    ) -> Fingerprint:
        shapes = repr([(name, *entry[-2:]) for name, entry in zip(names, state.metadata, strict=True)])
        kinds = repr([kind.__qualname__ for kind in state.modules])
        configuration, edits = upstream.configuration(self._model), state.alterations.edits
        structure = make_key(kinds, shapes, configuration, state.precision, *edits)
        tensor_keys = list(zip(state.metadata, state.samples, strict=True))

        def compute() -> str:
            known = dict(self._digests)
            for key, tensor in zip(tensor_keys, tensors, strict=True):
                if key not in known:
                    known[key] = Hashed(_digest(tensor), checksum(tensor))
            return json.dumps([known[key] for key in tensor_keys])

        on_devices = make_key(structure, repr([tensor.device for tensor in tensors]))
        described = make_key("with checksums", on_devices, *state.samples)
        pairs = json.loads(remember(described, compute) if remember else compute())
        self._hashed = [Hashed(*pair) for pair in pairs]
        self._digests = dict(zip(tensor_keys, self._hashed, strict=True))
        edited = [index for index, tensor in enumerate(tensors) if tensor.data_ptr() in self._edited]
        self._watched = sorted({*_smallest(tensors), *edited})
        digests = json.dumps([hashed.digest for hashed in self._hashed])
        return Fingerprint(
            make_key(structure, digests, repr(state.alterations.settings), *self._other_state(tensors)),
            on_devices,
            state.alterations.foreign_code,
        )

    def _other_state(self, hashed: list[Tensor]) -> Iterator[str]:
        """Hash tensors that are neither parameters nor buffers, as packed weights and scales often are."""
        seen = {tensor.data_ptr() for tensor in hashed}
        for value in self._model.state_dict().values():
            yield from (_digest(tensor) for tensor in _tensors_in(value) if tensor.data_ptr() not in seen)


_PLAIN = (nn.Parameter, Tensor)


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, tuple | list):
        for item in value:
            yield from _tensors_in(item)
    elif hasattr(value, "__tensor_flatten__"):
        yield from _tensors_in([getattr(value, name) for name in value.__tensor_flatten__()[0]])
    elif isinstance(value, Tensor):
        yield value.dequantize() if value.is_quantized else value.as_subclass(Tensor)


def _samples(tensors: list[Tensor]) -> list[bytes]:
    """Sample evenly spaced values of each tensor, with one transfer for each device and dtype."""
    groups: dict[object, dict[int, Tensor]] = {}
    for index, tensor in enumerate(tensors):
        if tensor.is_meta:
            raise Unsupported("offloaded weights")
        if count := tensor.numel():
            # Steps through storage, which is safe only where the values lie side by side.
            dense = tensor if tensor.is_contiguous() or is_transposed(tensor) else tensor.contiguous()
            size = min(count, SAMPLES_PER_TENSOR)
            sample = dense.as_strided((size,), ((count - 1) // max(size - 1, 1),))
            groups.setdefault((tensor.device, tensor.dtype), {})[index] = sample
    samples = [b""] * len(tensors)
    for group in groups.values():
        data, start = torch.cat(list(group.values())).cpu().view(torch.uint8).numpy().tobytes(), 0
        for index, sample in group.items():
            samples[index] = data[start : (start := start + sample.nbytes)]
    return samples


def _digest(tensor: Tensor) -> str:
    data = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
    return hashlib.sha256(data.numpy().data).hexdigest()


def _smallest(tensors: list[Tensor]) -> Iterator[int]:
    """Choose those that take next to no time to read. On a GPU, each would cost a wait."""
    room = WATCHED_BYTES
    for size, index in sorted((t.nbytes, index) for index, t in enumerate(tensors) if t.is_cpu):
        if (room := room - size) >= 0:
            yield index
