"""Writes a new export format's fixture: `python -m tests.formats.write_export_fixture FOLDER`.

The network is seeded and very narrow. What it should find comes from stock Ultralytics.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
import ultralytics
import yaml
from torch import nn
from ultralytics.nn.modules.block import BNContrastiveHead, Residual, SwiGLUFFN

from yoloe_cache import bundled
from yoloe_cache.export.writing import export

CONFIG = {
    "nc": 2,
    "reg_max": 2,
    "backbone": [[-1, 1, "Conv", [8, 3, 2]]] * 5,
    "head": [[[2, 3, 4], 1, "YOLOESegment", ["nc", 4, 8, 512, True]]],
}
WIDTH = 8  # Of embeddings. Ultralytics builds only with 512, which would take 6 MB.
CALL = {"imgsz": 96, "conf": 0.25, "max_det": 5}


@torch.no_grad()
def write_checkpoint(path):
    torch.manual_seed(0)
    path.with_suffix(".yaml").write_text(yaml.safe_dump(CONFIG))
    model = ultralytics.YOLOE(path.with_suffix(".yaml"))
    head = model.model.model[-1]
    head.embed, head.reprta = WIDTH, Residual(SwiGLUFFN(WIDTH, WIDTH))
    for level, layers in enumerate(head.cv3):
        layers[2], head.cv4[level] = nn.Conv2d(layers[2].in_channels, WIDTH, 1), BNContrastiveHead(WIDTH)
    embeddings = nn.functional.normalize(torch.randn(1, 2, WIDTH), dim=-1)
    for module in model.model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    model.model.train().predict(
        torch.rand(2, 3, 3, 3).repeat_interleave(32, 2).repeat_interleave(32, 3), tpe=embeddings
    )
    model.model.eval()
    for contrast in head.cv4:
        contrast.bias.fill_(-1)
    model.set_classes(["one", "other"], embeddings)
    model.save(path)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        write_checkpoint(checkpoint := Path(scratch, "narrow-seg.pt"))
        export(checkpoint, folder / "exported", cache=scratch)
        (result,) = ultralytics.YOLOE(checkpoint).predict(bundled.PICTURE, retina_masks=True, **CALL)
    expected = {
        "call": CALL,
        "rows": result.boxes.data.tolist(),
        "areas": result.masks.data.sum((1, 2)).tolist(),
    }
    (folder / "expected.json").write_text(json.dumps(expected))
