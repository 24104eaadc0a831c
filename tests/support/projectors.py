"""A tiny seeded vision tower of Gemma 3's kind, for the models of gguf_files.py."""

import gguf
import numpy as np

from tests.support.gguf_files import WIDTH

SIDE, PATCH, INNER = 32, 4, 32


def write_projector(path):
    """An image becomes four tokens."""
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("gemma3")
    writer.add_vision_image_size(SIDE)
    writer.add_vision_patch_size(PATCH)
    writer.add_vision_embedding_length(INNER)
    writer.add_vision_feed_forward_length(INNER)
    writer.add_vision_projection_dim(WIDTH)
    writer.add_vision_block_count(1)
    writer.add_vision_head_count(1)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    layer = ("attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down")
    shapes = {f"v.blk.0.{name}": (INNER, INNER) for name in layer}
    shapes |= dict.fromkeys(["v.blk.0.ln1", "v.blk.0.ln2", "mm.soft_emb_norm"], (INNER,))
    shapes["v.patch_embd"] = (INNER, 3, PATCH, PATCH)
    shapes["v.position_embd"] = ((SIDE // PATCH) ** 2, INNER)
    shapes["mm.input_projection"] = (INNER, WIDTH)
    chance = np.random.default_rng(0)
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", chance.normal(0, 0.5, shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
