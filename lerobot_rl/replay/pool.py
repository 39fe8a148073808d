"""Memory for batches of frames, reused once the caller has let go of it."""

import collections
import math
import weakref

import numpy as np

POOLED_BYTES = 1 << 18
_ALIGNMENT = 64  # copies into a misaligned array are several times slower

# The most recently released blocks. Appending to and popping from a deque are atomic, so no lock is needed.
_free: collections.deque[memoryview] = collections.deque(maxlen=12)


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Like `np.empty`, but without the page faults of fresh memory, which cost more than gathering frames into it.

    A block returns to the pool only when the last array or tensor that views it is gone.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < POOLED_BYTES:
        return np.empty(shape, dtype)
    block = _reuse(size) or _allocate(size)
    # Its base is not an array, so NumPy makes every later view refer to `lease` itself.
    lease = np.frombuffer(block, np.uint8)
    weakref.finalize(lease, _free.append, block).atexit = False
    return lease[:size].view(dtype).reshape(shape)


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
