"""Copying a batch of frames on several threads, since one core cannot use all of the memory's bandwidth."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

_MOST_THREADS = 4
_LEAST_BYTES = 1 << 20  # that are worth waking a thread for

_threads: ThreadPoolExecutor


def take(records: np.ndarray, slots: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    """As `records.take`, on no more threads than `torch.set_num_threads` allows, which is one in a DataLoader's worker.

    Torch's own threads are not used, because they hang in a forked child.
    """
    count = 1 if out is None else min(out.nbytes // _LEAST_BYTES, torch.get_num_threads(), _MOST_THREADS)
    if out is None or count < 2:
        return records.take(slots, 0, out, "wrap")
    pieces = zip(
        np.array_split(slots.reshape(-1), count),
        np.array_split(out.reshape(-1, *records.shape[1:]), count),
        strict=True,
    )
    (own_slots, own_out), *others = pieces
    copies = [_threads.submit(functools.partial(records.take, piece, 0, into, "wrap")) for piece, into in others]
    records.take(own_slots, 0, own_out, "wrap")
    for copy in copies:
        copy.result()
    return out


def _make_threads() -> None:
    global _threads
    _threads = ThreadPoolExecutor(_MOST_THREADS - 1, "lerobot_rl-copy")


_make_threads()
os.register_at_fork(after_in_child=_make_threads)
