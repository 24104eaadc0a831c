"""Finding small objects in overlapping tiles, and large ones in the whole image, once each."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from yoloe_cache.detection.detections import Detections
from yoloe_cache.detection.masks import Mask
from yoloe_cache.detection.settings import Settings
from yoloe_cache.media.boxes import overlaps
from yoloe_cache.media.letterbox import Size
from yoloe_cache.media.pictures import Picture

MAX_TILES = 20_000
EDGE = 0.015  # A box this share of a tile from a seam may go on beyond it.
SAME_OBJECT = 0.5  # The overlap above which two views show one object.
IN_VIEW = 0.85  # A tile with this share of an object in it sees that object as a whole.
MIN_PIECE = 0.1  # Of what a tile sees of a large object. Anything less is a small object in front of it.

Boxes = NDArray[np.float32]  # (boxes, 4): left, top, right and bottom.


def detect_in_tiles(
    picture: Picture, settings: Settings, detect: Callable[[Iterable[Picture]], Iterable[Detections]]
) -> Detections:
    """Merge the objects of the tiles and of the whole picture. `detect` finds those of each, in order."""
    assert settings.tile
    grid = tile_grid(picture.shape, settings.tile, settings.overlap)
    (whole,) = detect([picture])
    if len(grid) == 1:
        return whole
    views = zip(detect(picture.crop(*tile) for tile in grid.tolist()), grid, strict=True)
    parts = [_moved(found, tile, picture.shape) for found, tile in views]
    small = _stitched(parts, grid, settings.agnostic_nms)
    large = whole[is_large(whole.boxes, settings.tile, settings.overlap)]
    found = Detections.join([small.found, _unseen_by_tiles(large, small, settings.agnostic_nms)])
    rows = np.arange(len(found))
    found = found[
        _wholes(found, rows[: len(small.found)], small.tiles, small.is_open, settings.tile**2) == rows
    ]
    return found[np.argsort(-found.scores, kind="stable")].limited(settings.max_det)


def absorb_pieces(found: Detections, grid: NDArray[np.int64]) -> Detections:
    """Give each piece's score to its whole object, and drop it. It serves boxes whose tiles are unknown."""
    lines = (np.unique(side) for side in grid.T)
    nearest = [
        edges[np.abs(found.boxes[:, side, None] - edges).argmin(1)] for side, edges in enumerate(lines)
    ]
    cut = np.flatnonzero(_cut_sides(found.boxes, np.column_stack(nearest), grid).any(1))
    unknown_tiles, tile_area = np.zeros((len(cut), 4), np.float32), int((grid[0, 2:] - grid[0, :2]).prod())
    wholes = _wholes(found, cut, unknown_tiles, np.zeros(len(cut), bool), tile_area)
    scores = found.scores.copy()
    np.maximum.at(scores, wholes, found.scores)
    return replace(found, scores=scores)[wholes == np.arange(len(found))]


def is_large(boxes: Boxes, tile: int, overlap: float) -> NDArray[np.bool_]:
    """Tell which of the whole image's boxes count. Some tile has seen all of any other, in more detail."""
    return np.asarray((boxes[:, 2:] - boxes[:, :2]).max(1) > tile * overlap)


def is_sliver(boxes: Boxes, tiles: NDArray[np.intp] | int, grid: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Tell which boxes are cut by a seam, while the tile beyond it sees them with room to spare.

    The boxes are in pixels of the image. `tiles` has the row of the grid that each was found in.
    """
    own, margin = np.broadcast_to(grid[tiles], boxes.shape), _margin(grid)
    is_cut, slivers = _cut_sides(boxes, own, grid), np.zeros(len(boxes), bool)
    for axis in (0, 1):
        starts, ends = np.unique(grid[:, axis]), np.unique(grid[:, axis + 2])
        place = np.searchsorted(starts, own[:, axis])
        previous_end, next_start = ends[place - 1], starts[(place + 1) % len(starts)]
        slivers |= is_cut[:, axis] & (boxes[:, axis + 2] < previous_end - margin)
        slivers |= is_cut[:, axis + 2] & (boxes[:, axis] > next_start + margin)
    return slivers


def _cut_sides(boxes: Boxes, tiles: NDArray[np.int64], grid: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Tell which sides of each box lie on a seam: a side of its tile beyond which the image goes on."""
    return np.asarray((np.abs(boxes - tiles) <= _margin(grid)) & (tiles != [0, 0, *grid[-1, 2:]]))


def _margin(grid: NDArray[np.int64]) -> float:
    return float(EDGE * (grid[0, 2:] - grid[0, :2]).max())


def tile_grid(shape: Size, size: int, overlap: float) -> NDArray[np.int64]:
    """Return each tile's left, top, right and bottom.

    They are spread evenly and are all of one shape, so neighbours share at least the overlap.
    """
    counts = [max(math.ceil((side - size) / (size * (1 - overlap))), 0) + 1 for side in shape]
    if math.prod(counts) > MAX_TILES:
        raise ValueError(
            f"{shape[1]:,} x {shape[0]:,} pixels would be {math.prod(counts):,} tiles, and the limit is "
            f"{MAX_TILES:,}. Choose larger tiles."
        )
    height, width = (min(side, size) for side in shape)
    tops, lefts = (
        np.linspace(0, max(side - size, 0), n).round() for side, n in zip(shape, counts, strict=True)
    )
    return np.array([(left, top, left + width, top + height) for top, left in product(tops, lefts)], np.int64)


def _moved(found: Detections, tile: NDArray[np.int64], shape: Size) -> Detections:
    left, top = tile[:2].tolist()
    crops = found.mask_crops and [m._replace(left=m.left + left, top=m.top + top) for m in found.mask_crops]
    boxes = found.boxes + np.array([left, top] * 2, np.float32)
    return replace(found, boxes=boxes, image_shape=shape, mask_crops=crops)


class _Views(NamedTuple):
    """Every tile's detections, a row each."""

    found: Detections
    tiles: NDArray[np.intp]
    is_cut: NDArray[np.bool_]  # (rows, 4): whether each side of the box lies on a seam.


class _Objects(NamedTuple):
    """Holds a row for each object that a tile found."""

    found: Detections
    tiles: Boxes  # The tile that saw all of it. Empty if it was stitched from several.
    is_open: NDArray[np.bool_]  # Whether it goes on beyond a seam, where no tile found the rest.


def _stitched(parts: Sequence[Detections], grid: NDArray[np.int64], agnostic: bool) -> _Objects:
    views = _views(parts, grid)
    found, groups = views.found, list(_groups(views, grid, agnostic))
    objects, tiles, is_open = [found[:0]], np.zeros((len(groups), 4), np.float32), np.zeros(len(groups), bool)
    for number, rows in enumerate(groups):
        if uncut := [row for row in rows if not views.is_cut[row].any()]:
            best = max(uncut, key=found.scores.__getitem__)
            objects.append(found[best])
            tiles[number] = grid[views.tiles[best]]
        else:
            objects.append(_union(found[rows]))
            outermost = [*found.boxes[rows, :2].argmin(0), *found.boxes[rows, 2:].argmax(0)]
            is_open[number] = views.is_cut[rows][outermost, range(4)].any()
    return _Objects(Detections.join(objects), tiles, is_open)


def _views(parts: Sequence[Detections], grid: NDArray[np.int64]) -> _Views:
    found = Detections.join(parts)
    tiles = np.repeat(np.arange(len(grid)), [len(part) for part in parts])
    kept = ~is_sliver(found.boxes, tiles, grid)
    return _Views(found[kept], tiles[kept], _cut_sides(found.boxes[kept], grid[tiles[kept]], grid))


def _groups(views: _Views, grid: NDArray[np.int64], agnostic: bool) -> Iterator[list[int]]:
    """Yield the rows that show one object. A tile has told its objects apart, so no group has two of its."""
    group_of = [[row] for row in range(len(views.tiles))]
    for _, first, second in sorted(_matches(views, grid, agnostic), reverse=True):
        rows = group_of[first] + group_of[second]
        if len(set(views.tiles[rows])) == len(rows):
            for row in rows:
                group_of[row] = rows
    return (rows for row, rows in enumerate(group_of) if rows[0] == row)


def _matches(views: _Views, grid: NDArray[np.int64], agnostic: bool) -> Iterator[tuple[float, int, int]]:
    """Yield the pairs of rows whose boxes agree where both tiles can see, with their overlap there."""
    found, used = views.found, np.unique(views.tiles)
    rows_of = dict(
        zip(used, np.split(np.arange(len(found)), np.searchsorted(views.tiles, used[1:])), strict=False)
    )
    for tile in used:
        starts, ends = np.maximum(grid[used, :2], grid[tile, :2]), np.minimum(grid[used, 2:], grid[tile, 2:])
        for n in np.flatnonzero((starts < ends).all(1) & (used > tile)):
            ours, theirs = rows_of[tile], rows_of[used[n]]
            shared = np.tile(starts[n], 2), np.tile(ends[n], 2)
            ious = overlaps(found.boxes[ours].clip(*shared), found.boxes[theirs].clip(*shared))
            if not agnostic:
                ious *= found.class_ids[ours, None] == found.class_ids[theirs]
            yield from ((ious[a, b], ours[a], theirs[b]) for a, b in np.argwhere(ious > SAME_OBJECT))


def _union(pieces: Detections) -> Detections:
    """Join pieces into one object, with the class and score of the piece that is both large and sure."""
    box = np.hstack([pieces.boxes[:, :2].min(0), pieces.boxes[:, 2:].max(0)])
    best = pieces[int((_areas(pieces.boxes) * pieces.scores).argmax())]
    return replace(best, boxes=box[None], mask_crops=pieces.mask_crops and [Mask.union(pieces.mask_crops)])


def _unseen_by_tiles(large: Detections, small: _Objects, agnostic: bool) -> Detections:
    """Drop those of the whole image's objects that one tile had in view and found too."""
    found = small.found
    is_in_view = _intersections(small.tiles, large.boxes) > IN_VIEW * _areas(large.boxes)
    is_same_class = found.class_ids[:, None] == large.class_ids
    # The whole image's box of a small object is rough, so less overlap will do within a class.
    needed = np.where(is_same_class, SAME_OBJECT / 2, SAME_OBJECT if agnostic else np.inf)
    return large[~(is_in_view & (overlaps(found.boxes, large.boxes) > needed)).any(0)]


def _wholes(
    found: Detections, suspects: NDArray[np.intp], tiles: Boxes, is_open: NDArray[np.bool_], tile_area: int
) -> NDArray[np.intp]:
    """Return for each row that of the object of which it is a piece, or else its own.

    A tile that sees part of an object may take it for a whole one, and not even reach the seam. Only the
    `suspects` can be pieces, and `tiles` and `is_open` describe them as in `_Objects`.
    """
    areas, wholes, is_kept = _areas(found.boxes), np.arange(len(found)), np.ones(len(found), bool)
    is_kept[suspects] = False
    for n in np.lexsort((-areas[suspects], is_open)):
        row = suspects[n]
        shared = _intersections(found.boxes[[row]], found.boxes)[0]
        is_covering = is_kept & (shared > SAME_OBJECT * areas[row])
        if is_covering.any() and not is_open[n]:  # An open piece often looks like another class.
            visible = _intersections(tiles[[n]], found.boxes)[0]
            is_covering &= (found.class_ids == found.class_ids[row]) & (visible <= IN_VIEW * areas)
            is_covering &= areas[row] > MIN_PIECE * np.where(
                visible > 0, visible, np.minimum(areas, tile_area)
            )
        if is_covering.any():
            wholes[row] = (shared * is_covering).argmax()
        else:
            is_kept[row] = True
    return wholes


def _areas(boxes: Boxes) -> NDArray[np.float32]:
    return np.asarray((boxes[:, 2:] - boxes[:, :2]).prod(1))


def _intersections(ours: Boxes, theirs: Boxes) -> NDArray[np.float32]:
    sides = np.minimum(ours[:, None, 2:], theirs[:, 2:]) - np.maximum(ours[:, None, :2], theirs[:, :2])
    return np.asarray(sides.clip(0).prod(2))
