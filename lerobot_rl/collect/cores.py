"""Sharing the processor between torch and a robot."""

import contextlib
import os
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def one_core_spared() -> Iterator[None]:
    """Keep torch off one of the cores, if it has several.

    An operation waits for the slowest of its threads. So with one on every core, each frame that a camera decodes holds
    up the policy, and with it the arm.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, min(threads, (os.cpu_count() or 1) - 1)))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
