"""The toy `shapes` model that ships with the package."""

from pathlib import Path

_installed = Path(__file__).with_name("assets")
# In a checkout the folder is beside the package.
FOLDER = _installed if _installed.is_dir() else _installed.parent.with_name("assets")

MODEL_NAME = "shapes"
ENCODER_NAME = "shapes:toy"

CHECKPOINT = FOLDER / "shapes-seg.pt"
CONFIG = FOLDER / "shapes-seg.yaml"
ENCODER = FOLDER / "shapes-text.safetensors"
PICTURE = FOLDER / "shapes.jpg"
