"""Small seeded OWL checkpoints, and what plain transformers finds with a checkpoint."""

from functools import cache

import numpy as np
import torch
import transformers

TRAINED = "google/owlvit-base-patch32"
KINDS = {"owlvit": "OwlViT", "owlv2": "Owlv2"}
# Every patch is then an object of its best class, as in transformers, which has no NMS.
EVERY_PATCH = {"conf": 0, "iou": 1, "max_det": 10_000}


@torch.no_grad()
def write_checkpoint(folder, family, width=32, side=96):
    def of_family(suffix):
        return getattr(transformers, KINDS[family] + suffix)

    tower = {
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    vision = tower | {"image_size": side, "patch_size": 16}
    config = of_family("Config")(text_config=tower, vision_config=vision, projection_dim=width)
    model = of_family("ForObjectDetection")(config)
    # With transformers' own initial weights, scores and boxes are saturated, which would hide any error.
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        spread = weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1
        weight.normal_(1 if name.endswith("weight") and weight.ndim == 1 else 0, spread)
    # All texts would be nearly alike, and so would all patches, so what they share is projected out.
    tokens = trained_tokenizer()(worded("abcdefgh"), return_tensors="pt").input_ids
    texts = model.base_model.text_model(tokens).pooler_output
    patches = model.image_embedder(torch.ones(1, 3, side, side))[0].flatten(0, 2)
    for layer, rows in (model.base_model.text_projection, texts), (model.class_head.dense0, patches):
        shared = torch.nn.functional.normalize(rows.mean(0), dim=0)
        layer.weight -= torch.outer(layer.weight @ shared, shared)
    model.class_head.logit_shift.weight *= 0.1
    model.class_head.logit_shift.bias.fill_(-0.2)
    model.class_head.logit_scale.bias.fill_(6)
    model.save_pretrained(folder)
    images = of_family("ImageProcessor")(size={"height": side, "width": side})
    of_family("Processor")(images, trained_tokenizer()).save_pretrained(folder)
    return folder


@cache
def trained_tokenizer():
    return transformers.AutoTokenizer.from_pretrained(TRAINED)


class Oracle:
    def __init__(self, model):
        self.model = transformers.AutoModelForZeroShotObjectDetection.from_pretrained(model)
        self.processor = transformers.AutoProcessor.from_pretrained(model)

    @torch.no_grad()
    def __call__(self, pixels, texts, imgsz=None):
        """Each patch's box inside the BGR picture, and its score for each text."""
        size = {"size": dict(zip(("height", "width"), imgsz, strict=True))} if imgsz else {}
        inputs = self.processor(text=[texts], truncation=True, return_tensors="pt")
        inputs |= self.processor.image_processor(
            pixels[..., ::-1].copy(), input_data_format="channels_last", return_tensors="pt", **size
        )
        outputs, shape = self.model(**inputs, interpolate_pos_encoding=bool(imgsz)), pixels.shape[:2]
        (found,) = self.processor.post_process_grounded_object_detection(outputs, -1, [shape])
        return found["boxes"].numpy().clip(0, shape[::-1] * 2), outputs.logits[0].sigmoid().numpy()


def worded(names):
    return [f"a photo of a {name}" for name in names]


def assert_equals_patches(found, boxes, scores):
    """`Detections` of `EVERY_PATCH` against the oracle: scores within 1e-3, and boxes within a pixel."""
    assert len(found) == len(boxes)
    # Nearly equal scores may swap places, so each patch is paired with the object nearest in tolerances.
    box_errors = np.abs(boxes[:, None] - found.boxes).max(2)
    score_errors = np.abs(scores.max(1)[:, None] - found.scores)
    found = found[(box_errors + 1000 * score_errors).argmin(1)]
    np.testing.assert_allclose(found.boxes, boxes, atol=1, rtol=0)
    np.testing.assert_allclose(found.scores, scores.max(1), atol=1e-3, rtol=0)
    np.testing.assert_allclose(found.scores, scores[range(len(scores)), found.class_ids], atol=1e-3, rtol=0)
