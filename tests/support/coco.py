"""pycocotools, as the reference for average precision."""

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


def annotation(image, box, **fields):
    left, top, right, bottom = map(float, box)
    size = right - left, bottom - top
    return {
        "image_id": image,
        "category_id": 1,
        "bbox": [left, top, *size],
        "area": size[0] * size[1],
    } | fields


def coco_precision(found, truths):
    """Each picture has (boxes, scores) and (objects, crowds) of one class. Returns (IoU, recall)."""
    labels = [
        annotation(image, box, iscrowd=is_crowd)
        for image, kinds in enumerate(truths)
        for is_crowd, boxes in enumerate(kinds)
        for box in boxes
    ]
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": image} for image in range(len(truths))],
        "categories": [{"id": 1}],
        "annotations": [one | {"id": number} for number, one in enumerate(labels, 1)],
    }
    truth.createIndex()
    results = [
        annotation(image, box, score=float(score))
        for image, (boxes, scores) in enumerate(found)
        for box, score in zip(boxes, scores, strict=True)
    ]
    scoring = COCOeval(truth, truth.loadRes(results), "bbox")
    scoring.params.areaRng = scoring.params.areaRng[:1]
    scoring.evaluate()
    scoring.accumulate()
    return scoring.eval["precision"][:, :, 0, 0, -1]
