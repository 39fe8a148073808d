"""What a rollout tells those who follow it, such as an evaluation that films its episodes."""

from collections.abc import Callable

Running = dict[int, int]
"""The numbers of episodes, by their envs' positions in the batch."""

SOLVED_AT_RESET = "solved_at_reset"  # the env reported success before the first step
STOPPED = "stopped"  # by a key, a signal or an error, before it had an outcome


class Observer:
    """Each method does nothing unless it is overridden."""

    def observe(self, running: Running) -> None:
        """After each reset and each step, with the episodes that it concerned."""

    def end(self, member: int, number: int) -> None:
        """After an episode's last step has been observed, and before its env is reset. Not if it is discarded."""

    def mark(self, number: int, mark: str) -> None:
        """With `SOLVED_AT_RESET` or `STOPPED`, before that episode is yielded."""

    def discard(self, number: int) -> None:
        """That episode is about to be run again."""


class Watcher(Observer):
    """A function as an observer."""

    def __init__(self, watch: Callable[[Running], None]) -> None:
        self._watch = watch

    def observe(self, running: Running) -> None:
        self._watch(running)
