"""What differs between the families of detectors, apart from their weights."""

from typing import Literal, NamedTuple


class Family(NamedTuple):
    """Describes a family. `template`, `conf`, `iou` and `agnostic_nms` are its defaults for `Settings`."""

    name: str  # As in a manifest, and for OWL as in transformers' `model_type`.
    resizing: Literal["letterbox", "stretch", "pad"]
    template: str | None
    conf: float
    iou: float
    agnostic_nms: bool
    indexed_objects: int  # How many a new search index keeps of an image.
    max_patches: int | None = None  # In one input.

    @property
    def is_transformer(self) -> bool:
        return self.max_patches is not None

    def worded(self, text: str) -> str:
        """Put a text into the default template, unless it begins as that does: "a photo of the Alps"."""
        if self.template is None or text.lower().split()[:3] == self.template.split()[:3]:
            return text
        return self.template.replace("{}", text)


# Its defaults are Ultralytics'.
YOLOE = Family("yoloe", "letterbox", None, conf=0.25, iou=0.7, agnostic_nms=True, indexed_objects=80)
# Its defaults were chosen as in docs/benchmarks.md. Attention's memory grows with the patches' square.
OWL_VIT = Family(
    "owlvit",
    "stretch",
    "a photo of a {}",
    conf=0.15,
    iou=0.5,
    agnostic_nms=False,
    indexed_objects=192,
    max_patches=96**2,
)
OWL_V2 = OWL_VIT._replace(name="owlv2", resizing="pad")

OWL_ENCODER = "owl"  # The name of an encoder that is part of its checkpoint.
FAMILIES = {family.name: family for family in (YOLOE, OWL_VIT, OWL_V2)}
