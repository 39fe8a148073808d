"""The labels of a cache: the tasks that were imported, with its source's logs laid over them. Nothing is mirrored."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from lerobot_rl.store.labels.edit import Edit
from lerobot_rl.store.labels.history import Step
from lerobot_rl.store.labels.recorded import recorded_outcomes, reward_scale
from lerobot_rl.store.labels.state import NO_LABELS, LabelFollower, LabelState
from lerobot_rl.store.sources.labels import SourceLabels
from lerobot_rl.store.sources.link import Link

if TYPE_CHECKING:
    from lerobot_rl.store.folder import Snapshot


class SourceFollower(LabelFollower):
    """Keeps up with whichever process edits the source, through whichever cache."""

    def __init__(self, root: Path, is_in_place: Callable[[], bool], link: Link) -> None:
        super().__init__(root, is_in_place)
        self.source = SourceLabels(link)
        self._state: LabelState | None = None
        self._is_settled = False
        self._steps: list[Step] = []
        self._taken = 0

    def latest(self, commit: "Snapshot") -> LabelState:
        if self.source.is_current() and self._is_settled and self._state:
            return self._state
        return self.refresh(commit)

    def refresh(self, commit: "Snapshot", also: Iterable[str] = ()) -> LabelState:
        if not commit.files:
            return NO_LABELS
        with self._mutex:
            was_settled, self._is_settled = self._is_settled, False
            if self._state is None:
                super().latest(commit)
            self.source.refresh(also)
            steps = self.source.steps
            if self._state is None or not was_settled or steps is not self._steps or len(steps) > self._taken:
                self._take(steps, commit)
                self._state = LabelState(self.ledger, self.source.position)
            self._is_settled = True
            return self._state

    def _take(self, steps: list[Step], commit: "Snapshot") -> None:
        if steps is not self._steps:
            self.ledger.forget_edits()
            self._taken = 0
            self._steps = steps
        usual_reward = functools.cache(lambda: reward_scale(commit, int).ordinary)

        def resolved(episode: int, edit: Edit) -> Edit:
            if edit.success is None and edit.reward is None and edit.stop is None:
                return edit
            return edit.resolved(*recorded_outcomes(commit, episode, int), usual_reward)

        for step in steps[self._taken :]:
            edits = {episode: resolved(episode, edit) for episode, edit in step.edits.items()}
            self.laid_over.update(edits)
            self.ledger.take_step(step._replace(edits=edits))
            self._taken += 1
