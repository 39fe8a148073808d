"""A forked child inherits its parent's locks and descriptors, but none of the threads that would release them."""

import os
import weakref
from typing import Protocol


class Forkable(Protocol):
    def after_fork(self) -> None:
        """Runs in the child, before anything else does."""


_alive: weakref.WeakSet[Forkable] = weakref.WeakSet()
_forks = 0


def watch(owner: Forkable) -> None:
    _alive.add(owner)


def count() -> int:
    """How often this process and its ancestors have forked. In a new child, that includes its own fork."""
    return _forks


def _before_fork() -> None:
    global _forks
    _forks += 1


def _after_fork() -> None:
    for owner in list(_alive):
        owner.after_fork()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
