"""Episodes that repeat an earlier one, exactly or but for a little noise or a few steps."""

import numpy as np

_EXACT = 1e-6  # as a share of the entries' ranges
_NEAR = 0.04
_CLOSER = 0.2  # of the distance at which episodes usually have their second neighbour
_LENGTHS = 0.1  # the share by which the lengths may differ
_LEVELS = 4  # of 255, by which the cameras' mean pictures may differ
_ALL_PAIRS = 4096  # episodes; of more, each is compared with its neighbours along two axes
_NEIGHBOURS = 128


def originals(sketches: np.ndarray, steps: np.ndarray, thumbnails: np.ndarray) -> np.ndarray:
    """For each episode the place of the first one that it repeats, or else its own."""
    count = len(steps)
    first = np.arange(count)
    if count < 2 or not sketches.any():
        return first
    rows = np.concatenate([sketches, steps[:, None], thumbnails], axis=1, dtype=np.float32)
    _, distinct, copies = np.unique(rows.view(f"V{rows.strides[0]}")[:, 0], return_index=True, return_inverse=True)
    neighbours, distances, second = _nearest(sketches[distinct])
    ours = distinct
    theirs = distinct[neighbours]
    is_near = distances <= max(
        _CLOSER * min(np.median(second), _NEAR / _CLOSER if len(distinct) > 2 else _NEAR), _EXACT
    )
    is_near &= np.abs(steps[ours] - steps[theirs]) <= _LENGTHS * steps[ours]
    is_near &= (np.abs(thumbnails[ours] - thumbnails[theirs]) <= _LEVELS).all(1)
    ours = ours[is_near]
    theirs = theirs[is_near]
    while (first[ours] != first[theirs]).any():
        earliest = np.minimum(first[ours], first[theirs])
        np.minimum.at(first, ours, earliest)
        np.minimum.at(first, theirs, earliest)
        first = first[first]
    return first[distinct[copies]]


def _nearest(sketches: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each one's nearest other, the distance to that, and the distance to the next nearest."""
    count = len(sketches)
    neighbours = np.arange(count)
    squares = np.full((2, count), np.inf)
    reach = count if count <= _ALL_PAIRS else _NEIGHBOURS
    for axis in range(1 if count <= _ALL_PAIRS else 2):
        order = np.argsort(sketches[:, axis])
        points = sketches[order].astype(np.float64)
        norms = np.square(points).sum(1)
        for start in range(0, count, _NEIGHBOURS):
            ours = slice(start, start + _NEIGHBOURS)
            theirs = slice(max(start - reach, 0), start + _NEIGHBOURS + reach)
            gaps = norms[theirs] - 2 * points[ours] @ points[theirs].T
            rows = np.arange(len(gaps))
            gaps[rows, rows + start - theirs.start] = np.inf
            best = gaps.argmin(1)
            nearest = gaps[rows, best] + norms[ours]
            gaps[rows, best] = np.inf
            is_nearer = nearest < squares[0, order[ours]]
            neighbours[order[ours][is_nearer]] = order[theirs][best[is_nearer]]
            squares[:, order[ours]] = np.minimum(squares[:, order[ours]], [nearest, gaps.min(1) + norms[ours]])
    distances, second = np.sqrt(squares.clip(min=0))
    return neighbours, distances, second
