"""A forked child inherits its parent's locks and descriptors, but none of the threads that would release them."""

import os
import weakref
from typing import Protocol


class Forkable(Protocol):
    def after_fork(self) -> None:
        """Runs in the child, before anything else does."""


_alive: weakref.WeakSet[Forkable] = weakref.WeakSet()


def watch(owner: Forkable) -> None:
    _alive.add(owner)


def _after_fork() -> None:
    for owner in list(_alive):
        owner.after_fork()


os.register_at_fork(after_in_child=_after_fork)
