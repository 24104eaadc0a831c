"""An encoder that is ready to run."""

from collections.abc import Callable, Sequence
from pathlib import Path

from yoloe_cache.encoder.graph_blocks import GraphBlocks, block_graph
from yoloe_cache.encoder.tokens import tokenizer
from yoloe_cache.encoder.tower import Floats, RunBlocks, TextTower
from yoloe_cache.network.sessions import GRAPH_RUNTIMES


class Encoder:
    """A tower, or else a source model that didn't convert. An export brings its own `merges` and `graph`."""

    def __init__(
        self,
        model: TextTower | Callable[[Sequence[str]], Floats],
        merges: Path | None = None,
        graph: bytes | None = None,
    ) -> None:
        self.model, self._merges, self._graph = model, merges, graph
        self._blocks: dict[str, RunBlocks] = {}

    def encode(self, names: Sequence[str], engine: str) -> Floats:
        """A unit vector for each name. `engine` is "onnx", "openvino" or a torch device."""
        if not isinstance(tower := self.model, TextTower):
            return tower(names)  # On torch's CPU, since a trace may have its device baked in.
        prompts = tokenizer(self._merges).unpadded(names, tower.context_length)
        if (blocks := self._blocks.get(engine)) is None:
            blocks = self._on(engine, tower)
            # A GPU's copy of the weights is freed when the model moves. Sessions must outlive a fork.
            kept = {name: one for name, one in self._blocks.items() if name in GRAPH_RUNTIMES}
            self._blocks = kept | {engine: blocks}
        return tower.encode(prompts, blocks)

    def _on(self, engine: str, tower: TextTower) -> RunBlocks:
        if engine in GRAPH_RUNTIMES:
            return GraphBlocks(tower, engine, lambda: self._graph or block_graph(tower))
        from yoloe_cache.encoder.torch_blocks import TorchBlocks

        return TorchBlocks(tower, engine)
