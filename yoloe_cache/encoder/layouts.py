"""Picking the text tower out of a CLIP model's weights, and giving it open_clip's names."""

import re
from collections.abc import Mapping

from torch import Tensor

_APPLE_TO_OPEN_CLIP = {
    r"^embedding_layer\.": "token_embedding.",
    r"^positional_embedding\..*": "positional_embedding",
    r"^transformer\.(?=\d)": "transformer.resblocks.",
    r"pre_norm_mha\.0": "ln_1",
    r"pre_norm_mha\.1\.qkv_proj\.": "attn.in_proj_",
    r"pre_norm_mha\.1": "attn",
    r"pre_norm_ffn\.0": "ln_2",
    r"pre_norm_ffn\.1": "mlp.c_fc",
    r"pre_norm_ffn\.4": "mlp.c_proj",
    r"^final_layer_norm": "ln_final",
    r"^projection_layer$": "text_projection",
}
_TOWER_PARTS = ("token_embedding.", "positional_embedding", "transformer.", "ln_final.", "text_projection")


def text_weights(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tower's tensors, under whatever prefix they are. Only a probe can tell that they are complete."""
    tables = (re.fullmatch(r"(.*?)(?:token_embedding|embedding_layer)\.weight", name) for name in state)
    prefix = next((table[1] for table in tables if table), None)
    if prefix is None:
        raise KeyError("token_embedding.weight")
    renamed = {_rename(name[len(prefix) :]): w for name, w in state.items() if name.startswith(prefix)}
    weights = {name: weight.detach() for name, weight in renamed.items() if name.startswith(_TOWER_PARTS)}
    weights["positional_embedding"] = weights["positional_embedding"].flatten(0, -2)
    return weights


def _rename(name: str) -> str:
    for pattern, replacement in _APPLE_TO_OPEN_CLIP.items():
        name = re.sub(pattern, replacement, name)
    return name
