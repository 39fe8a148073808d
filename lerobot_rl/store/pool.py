"""Memory for batches of frames, reused once the caller has let go of it."""

import collections
import contextlib
import math
import weakref

import numpy as np

_POOLED_BYTES = range(1 << 18, 1 << 29)
_MOST_FREE_BYTES = 1 << 29
_ALIGNMENT = 64  # copies into a misaligned array are several times slower

# The most recently released blocks. Each operation on a deque is atomic, so no lock is needed.
_free: collections.deque[memoryview] = collections.deque(maxlen=12)


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Like `np.empty`, but without the page faults of fresh memory, which cost more than gathering frames into it.

    A block returns to the pool only when the last array or tensor that views it is gone.
    """
    size = math.prod(shape) * dtype.itemsize
    if size not in _POOLED_BYTES:
        return np.empty(shape, dtype)
    block = _reuse(size) or _allocate(size)
    # Its base is not an array, so NumPy makes every later view refer to `lease` itself.
    lease = np.frombuffer(block, np.uint8)
    weakref.finalize(lease, _release, block).atexit = False
    return lease[:size].view(dtype).reshape(shape)


def _release(block: memoryview) -> None:
    _free.append(block)
    with contextlib.suppress(IndexError):  # another thread emptied it
        while sum(map(len, _free.copy())) > _MOST_FREE_BYTES:
            _free.popleft()


def _reuse(size: int) -> memoryview | None:
    for _ in range(len(_free)):
        try:
            block = _free.pop()
        except IndexError:  # another thread took it
            return None
        if size <= len(block) <= 1.25 * size:
            return block
        _free.appendleft(block)
    return None


def _allocate(size: int) -> memoryview:
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    skip = -raw.ctypes.data % _ALIGNMENT
    return raw[skip : skip + size].data
