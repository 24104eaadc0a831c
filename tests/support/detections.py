"""Comparing Ultralytics results."""

import torch


def assert_same_detections(ours, stock):
    """Scores within 1e-4, boxes within 0.1 px, and masks that differ by a few edge pixels at most."""
    assert ours.names == stock.names
    assert len(ours) == len(stock) > 0, (len(ours), len(stock))
    # Two nearly equal scores may swap places.
    order = torch.cdist(stock.boxes.data.double(), ours.boxes.data.double()).argmin(1)
    assert len(order.unique()) == len(order)
    boxes = ours.boxes[order]
    assert torch.equal(boxes.cls, stock.boxes.cls)
    torch.testing.assert_close(boxes.conf, stock.boxes.conf, atol=1e-4, rtol=0)
    torch.testing.assert_close(boxes.xyxy, stock.boxes.xyxy, atol=0.1, rtol=0)
    assert (ours.masks is None) == (stock.masks is None)
    if stock.masks is not None:
        assert (ours.masks.data[order] != stock.masks.data).sum() <= 1e-3 * stock.masks.data.sum()


def found(result):
    """The names of what was detected, sorted."""
    return sorted(result.names[int(index)] for index in result.boxes.cls)
