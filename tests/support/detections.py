"""Comparing Ultralytics' results and our `Detections`."""

import numpy as np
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


def assert_equals_result(ours, stock):
    """`Detections` against stock's result with `retina_masks`.

    Without masks, stock's must have none either.
    """
    expected = stock.boxes.data.cpu().numpy()
    assert len(ours) == len(expected) > 0, (len(ours), len(expected))
    rows = np.column_stack([ours.boxes, ours.scores, ours.class_ids])
    ours = ours[np.abs(expected[:, None] - rows).sum(2).argmin(1)]  # Nearly equal scores may swap places.
    assert ours.class_ids.tolist() == expected[:, 5].tolist()
    assert ours.names.tolist() == [stock.names[number] for number in ours.class_ids]
    np.testing.assert_allclose(ours.scores, expected[:, 4], atol=1e-3)
    np.testing.assert_allclose(ours.boxes, expected[:, :4], atol=0.5)
    assert (ours.masks is None) == (stock.masks is None)
    if stock.masks is not None:
        masks = stock.masks.data.cpu().numpy().astype(bool)
        assert np.count_nonzero(ours.masks != masks) <= 1e-3 * np.count_nonzero(masks)


def assert_equal(one, other):
    """Two `Detections`, up to rounding."""
    assert one.names.tolist() == other.names.tolist() != []
    np.testing.assert_allclose(one.scores, other.scores, atol=1e-4)
    np.testing.assert_allclose(one.boxes, other.boxes, atol=0.1)
    assert (one.masks is None) == (other.masks is None)
    if one.masks is not None:
        assert np.count_nonzero(one.masks != other.masks) <= 1e-3 * np.count_nonzero(one.masks)
