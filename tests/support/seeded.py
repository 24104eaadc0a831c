"""Seeded stand-ins for the published weights: the same architectures and file formats, random numbers."""

import runpy
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace

import cv2
import torch
import torch.nn.functional as F
import ultralytics
from torch import nn
from ultralytics.nn.modules import Conv

PHOTOS = [ultralytics.ASSETS / "bus.jpg", ultralytics.ASSETS / "zidane.jpg"]
NAMES = ["person", "bus", "fire truck", "fire hydrant", "a photo of a tie", "Crème brûlée"]
CHECKPOINTS = ["yoloe-v8s-seg.pt", "yoloe-11s-seg.pt", "yoloe-26n-seg.pt"]


def dataset_names(dataset):
    path = ultralytics.ASSETS.with_name("cfg") / "datasets" / f"{dataset}.yaml"
    return list(ultralytics.utils.YAML.load(path)["names"].values())


@cache
def _open_clip_tokenizer():
    # Importing the whole package would add seconds to stock's timings that stock doesn't really spend.
    module = runpy.run_path(str(Path(find_spec("open_clip").origin).with_name("tokenizer.py")))
    return module["SimpleTokenizer"]()


def tokenize(texts, truncate=True):
    """What `open_clip.tokenize` gives, by open_clip's own code and none of ours."""
    return _open_clip_tokenizer()(texts)


def stock_yoloe(model, **options):
    """Stock Ultralytics. Its `clip` package comes from git, so open_clip's equal tokenizer stands in."""
    sys.modules["clip"] = ModuleType("clip")
    sys.modules["clip"].clip = SimpleNamespace(tokenize=tokenize)
    return ultralytics.YOLOE(model, **options)


class Attention(nn.Module):
    def __init__(self, width, heads, causal):
        super().__init__()
        self.qkv_proj, self.out_proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.heads, self.causal = heads, causal

    def forward(self, x):
        query, key, value = self.qkv_proj(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=self.causal)
        return self.out_proj(attended.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width, heads, causal):
        super().__init__()
        self.pre_norm_mha = nn.Sequential(nn.LayerNorm(width), Attention(width, heads, causal))
        wide = nn.Linear(width, 4 * width), nn.GELU(), nn.Identity(), nn.Linear(4 * width, width)
        self.pre_norm_ffn = nn.Sequential(nn.LayerNorm(width), *wide)

    def forward(self, x):
        x = x + self.pre_norm_mha(x)
        return x + self.pre_norm_ffn(x)


class AppleTower(nn.Module):
    """Has the weight names of Apple's MobileCLIP. Like its trace, it fails on fewer than 77 tokens."""

    def __init__(self, width, layers, heads, output=512, causal=True):
        super().__init__()
        self.embedding_layer = nn.Embedding(49408, width)
        positions = nn.ParameterDict({"pos_embed": torch.randn(1, 1, 77, width) * 0.02})
        self.positional_embedding = nn.ModuleDict({"pos_embed": positions})
        self.transformer = nn.Sequential(*(Block(width, heads, causal) for _ in range(layers)))
        self.final_layer_norm = nn.LayerNorm(width)
        self.projection_layer = nn.Parameter(torch.randn(width, output) * width**-0.5)

    def forward(self, tokens):
        x = self.embedding_layer(tokens) + self.positional_embedding["pos_embed"]["pos_embed"][0]
        x = self.final_layer_norm(self.transformer(x))
        return x[torch.arange(x.shape[0]), tokens.argmax(-1)] @ self.projection_layer


class TorchBlock(nn.Module):
    def __init__(self, width, heads, batch_first, native):
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = nn.MultiheadAttention(width, heads, batch_first=batch_first)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        # Only a boolean mask lets PyTorch take its native, fused attention.
        self.register_buffer("mask", torch.full((77, 77), -torch.inf).triu(1).to(bool if native else None))

    def forward(self, x):
        normed = self.ln_1(x)
        x = x + self.attn(normed, normed, normed, attn_mask=self.mask, need_weights=False)[0]
        return x + self.mlp(self.ln_2(x))


class TorchTower(nn.Module):
    """CLIP's text tower on nn.MultiheadAttention, as open_clip built it when MobileCLIP2 came out."""

    def __init__(self, width, layers, heads, batch_first=True, native=False):
        super().__init__()
        self.token_embedding = nn.Embedding(49408, width)
        self.positional_embedding = nn.Parameter(torch.randn(77, width) * 0.02)
        self.blocks = nn.Sequential(*(TorchBlock(width, heads, batch_first, native) for _ in range(layers)))
        self.ln_final = nn.LayerNorm(width)
        self.text_projection = nn.Parameter(torch.randn(width, 512) * width**-0.5)
        self.batch_first = batch_first

    def forward(self, tokens):
        x = self.token_embedding(tokens) + self.positional_embedding[: tokens.shape[1]]
        x = self.blocks(x) if self.batch_first else self.blocks(x.transpose(0, 1)).transpose(0, 1)
        return self.ln_final(x)[torch.arange(x.shape[0]), tokens.argmax(-1)] @ self.text_projection


class Normalised(nn.Module):
    def __init__(self, tower, unused_weights=1):
        super().__init__()
        self.text_encoder = tower
        self.image_encoder = nn.Parameter(torch.randn(unused_weights))

    def forward(self, tokens):
        return F.normalize(self.text_encoder(tokens), dim=-1)


def text_model(layout, seed=0, width=32, layers=2, heads=2, unused_weights=1, **options):
    """A text encoder, by default a tiny one."""
    torch.manual_seed(seed)
    if layout == "open_clip":
        from open_clip.transformer import TextTransformer

        tower = TextTransformer(width=width, heads=heads, layers=layers, output_dim=512, **options)
    elif layout == "unknown":
        tower = nn.Sequential(nn.EmbeddingBag(49408, width), nn.Linear(width, 512))
    else:
        tower = {"apple": AppleTower, "torch": TorchTower}[layout](width, layers, heads, **options)
    for parameter in tower.requires_grad_(False).parameters():
        if parameter.ndim == 1:  # Norms and biases start as ones and zeros, which would hide a mix-up.
            parameter += 0.02 * torch.randn_like(parameter)
    return Normalised(tower, unused_weights).eval()


def trace(model):
    with torch.no_grad():
        return torch.jit.trace(model, torch.arange(2 * 77).view(2, 77), check_trace=False)


def write_encoder(path, layout="apple", seed=0, freeze=None, **options):
    """A traced `text_model`. `freeze` is torch.jit.freeze or torch.jit.optimize_for_inference."""
    traced = trace(text_model(layout, seed, **options))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (freeze(traced) if freeze else traced).save(str(path))
    return Path(path)


def write_full_size_encoders(folder, with_image_tower=False):
    size = {"width": 512, "layers": 12, "heads": 8}
    unused_weights = 86_000_000 if with_image_tower else 1  # Makes the file 600 MB, like the published one.
    write_encoder(folder / "mobileclip_blt.ts", "apple", 1, unused_weights=unused_weights, **size)
    write_encoder(folder / "mobileclip2_b.ts", "torch", 2, freeze=torch.jit.optimize_for_inference, **size)


def write_checkpoint(path, seed=0, calibrated=True):
    """A detector with the architecture that its name says. Calibrating is needed only to detect with it."""
    torch.manual_seed(seed)
    model = ultralytics.YOLOE(Path(path).with_suffix(".yaml").name)
    with torch.no_grad():
        for parameter in model.model.model[-1].reprta.parameters():  # It starts as the identity.
            parameter.normal_(0, 0.05)
        if calibrated:
            _calibrate_on_photos(model.model)
    model.save(path)
    return Path(path)


def _calibrate_on_photos(network):
    """Make it find a few dozen things in a photo."""
    head = network.model[-1]
    photos = [cv2.resize(cv2.imread(str(photo)), (640, 480))[..., ::-1].copy() for photo in PHOTOS]
    images = torch.stack([torch.from_numpy(photo) for photo in photos]).permute(0, 3, 1, 2) / 255
    for name, module in network.named_modules():
        if isinstance(module, nn.Conv2d) and "one2one" in name:  # It starts as a copy of the other.
            module.weight.copy_(module.weight.roll(1, 0))
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
        if isinstance(module, Conv):  # Keeps SiLU nearly linear, or a few outliers would saturate scores.
            module.bn.weight.fill_(0.5)
            module.bn.bias.fill_(1.5)
    network.train().predict(images)
    network.eval()
    prompts = F.normalize(torch.randn(1, 16, 512), dim=-1)
    for branch, outputs in _branches(network.predict(images, tpe=prompts)[1]):
        _calibrate(getattr(head, branch), outputs["scores"])


def _branches(outputs):
    if "one2one" in outputs:
        return [("cv4", outputs["one2many"]), ("one2one_cv4", outputs["one2one"])]
    return [("cv4", outputs)]


def _calibrate(levels, logits):
    """Spread each level's logits, with about three in a thousand above the default confidence."""
    for level, part in zip(levels, logits.split([80 * 60, 40 * 30, 20 * 15], dim=-1), strict=True):
        centred = part - level.bias
        level.logit_scale -= centred.std().log()
        level.bias.fill_(-1.1 - (centred / centred.std()).quantile(0.997))
