"""An encoder that is ready to run."""

from collections.abc import Callable, Sequence
from pathlib import Path

from yoloe_cache.encoder.graph_blocks import GraphBlocks
from yoloe_cache.encoder.tokens import tokenizer
from yoloe_cache.encoder.tower import Floats, RunBlocks, TextTower
from yoloe_cache.runtimes.sessions import GRAPH_RUNTIMES


class Encoder:
    """Runs a converted tower, or a source model that didn't convert. An export brings its own `merges`."""

    def __init__(
        self, model: TextTower | Callable[[Sequence[str]], Floats], merges: Path | None = None
    ) -> None:
        self.model, self._merges = model, merges
        self._blocks: dict[str, RunBlocks] = {}

    def encode(self, names: Sequence[str], engine: str) -> Floats:
        """Return a unit vector for each name. `engine` is "onnx", "openvino" or a torch device."""
        if not isinstance(tower := self.model, TextTower):
            return tower(names)  # On torch's CPU, since a trace may have its device baked in.
        prompts = tokenizer(self._merges, tower.dialect).unpadded(names, tower.context_length)
        if (blocks := self._blocks.get(engine)) is None:
            blocks = self._on(engine, tower)
            self._blocks = {engine: blocks}  # Only the latest, which frees a GPU that the model has left.
        return tower.encode(prompts, blocks)

    def _on(self, engine: str, tower: TextTower) -> RunBlocks:
        if engine in GRAPH_RUNTIMES:
            return GraphBlocks(tower, engine)
        from yoloe_cache.encoder.torch_blocks import TorchBlocks

        return TorchBlocks(tower, engine)
