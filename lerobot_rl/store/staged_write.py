"""One call's steps, where some continue an episode or leave one under way: which go where, and in what order.

A write is applied whole or not at all. After a disk error or an interrupt, staged steps stay for a retry unless their
commit got through.
"""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from lerobot_rl import durable
from lerobot_rl.spec.episode import DONE
from lerobot_rl.spec.metadata import NO_METADATA, EpisodeMetadata
from lerobot_rl.store.commit import Committer
from lerobot_rl.store.encoding import Encoder
from lerobot_rl.store.finished import Finished, WholeEpisodes
from lerobot_rl.store.lanes import seats_of
from lerobot_rl.store.lock import in_turn
from lerobot_rl.store.staging import Addition, Stage, surely
from lerobot_rl.store.streams import Pieces, Steps

log = logging.getLogger(__name__)

NO_STEPS = torch.zeros(0, dtype=torch.int64)


class Batch(NamedTuple):
    """Steps that have been checked."""

    steps: Steps
    pieces: Pieces
    metadata: list[EpisodeMetadata] | None  # of each piece, if any came with them

    def metadata_where(self, chosen: np.ndarray) -> list[EpisodeMetadata]:
        if self.metadata is None:
            return [NO_METADATA] * np.count_nonzero(chosen)
        return [self.metadata[place] for place in np.flatnonzero(chosen).tolist()]

    def whole_episodes(self, encoder: Encoder, chosen: np.ndarray) -> list[WholeEpisodes]:
        chosen = chosen & (self.pieces.lengths > 0)
        if not np.count_nonzero(chosen):
            return []
        return [WholeEpisodes(encoder, self.steps.columns, self.pieces.where(chosen), self.metadata_where(chosen))]


class StagedWrite:
    """An env's first piece may continue its episode, and its last may begin one. Any others are whole episodes."""

    def __init__(self, stage: Stage, committer: Committer, batch: Batch) -> None:
        self._stage = stage
        self._committer = committer
        self._batch = batch
        self._lanes = stage.lanes.of(batch.steps)[batch.pieces.envs]  # of each piece

    def run(self, capacity: int) -> torch.Tensor:
        """Returns the numbers of the steps that were committed."""
        stage = self._stage
        pieces = self._batch.pieces
        cut = self._cut_at_jumps()
        if len(stage) + len(self._batch.steps.columns[DONE]) > capacity:
            cut = torch.cat([cut, self._make_room(capacity)])
        before = stage.lanes.lengths[self._lanes]
        if np.count_nonzero(pieces.ends):
            ended = self._end_episodes(before)
            return ended if cut is NO_STEPS else torch.cat([cut, ended])

        addition = self._prepare(pieces.is_first, before)
        stage.put(addition)
        surely(functools.partial(stage.accept, addition))
        return cut

    def _cut_at_jumps(self) -> torch.Tensor:
        steps, pieces, _ = self._batch
        jumped = self._stage.jumps(self._lanes[pieces.is_first], steps.columns, pieces.starts[pieces.is_first])
        if not jumped:
            return NO_STEPS
        log.warning("An unfinished episode does not lead to the next step written, so it is kept as truncated.")
        return commit_lanes(self._stage, self._committer, np.array(jumped))

    def _make_room(self, capacity: int) -> torch.Tensor:
        """Cut the longest episodes under way, so that no more is staged than the buffer could keep."""
        pieces = self._batch.pieces
        lengths = self._stage.lanes.lengths
        is_staged = ~pieces.ends | (pieces.is_first & (lengths[self._lanes] > 0))
        excess = lengths.sum() + pieces.lengths[is_staged].sum() - capacity
        if excess <= 0:
            return NO_STEPS
        longest_first = np.argsort(-lengths, kind="stable")
        count = lengths[longest_first].cumsum().searchsorted(excess) + 1
        cut = commit_lanes(self._stage, self._committer, longest_first[:count], keep_metadata=True)
        writing = set(seats_of(self._batch.steps))
        self._stage.release([seat for seat in self._stage.lanes.seats if seat not in writing])  # they may never go on
        return cut

    def _end_episodes(self, before: np.ndarray) -> torch.Tensor:
        stage = self._stage
        batch = self._batch
        pieces = batch.pieces
        has_episode = before > 0
        if stage.metadata:  # that of an episode which was cut to make room goes on with the rest of it
            has_episode |= np.isin(self._lanes, list(stage.metadata))
        is_early = pieces.is_first & (has_episode | ~pieces.ends)
        is_late = ~(pieces.is_first | pieces.ends)  # these have to wait until the commit has freed their lanes
        whole = batch.whole_episodes(stage.encoder, pieces.ends & ~is_early)
        early = self._prepare(is_early, before[is_early])
        late = self._prepare(is_late, np.zeros(np.count_nonzero(is_late), np.int64)) if is_late.any() else None
        stage.put(early)
        ends = pieces.ends[is_early]

        def apply() -> None:
            stage.accept(early.without(ends))
            stage.clear(early.lanes[ends])
            if late:
                stage.put(late)
                stage.accept(late)
            stage.release(seats_of(batch.steps))

        stored = ends & (early.lengths > 0)
        ended = _Ended(early.lanes[stored], early.episodes[stored], early.lengths[stored], early.metadata)
        return in_turn(self._committer.lock, _commit, stage, self._committer, ended, whole, apply)

    def _prepare(self, chosen: np.ndarray, before: np.ndarray) -> Addition:
        batch = self._batch
        lanes = self._lanes[chosen]
        metadata = {}
        if batch.metadata is not None:
            given = zip(lanes.tolist(), batch.metadata_where(chosen), batch.pieces.is_first[chosen], strict=True)
            known = self._stage.metadata
            for lane, new, is_first in given:
                metadata[lane] = known.get(lane, NO_METADATA).updated(new) if is_first else new
        try:
            return self._stage.prepare(lanes, before, batch.steps.columns, batch.pieces.where(chosen), metadata)
        except OSError:
            self._committer.check_in_place()
            with durable.disk_errors(self._committer.action):  # only now, as it costs a tenth of adding a step
                raise


class _Ended(NamedTuple):
    """Episodes whose steps are all in their lanes."""

    lanes: np.ndarray
    episodes: np.ndarray
    lengths: np.ndarray
    metadata: dict[int, EpisodeMetadata]  # by lane, where the stage does not have it yet


def commit_lanes(stage: Stage, committer: Committer, lanes: np.ndarray, *, keep_metadata: bool = False) -> torch.Tensor:
    """Commit the episodes under way in these lanes as truncated."""
    lanes = lanes[stage.lanes.lengths[lanes] > 0]
    if not len(lanes):
        return NO_STEPS
    ended = _Ended(lanes, stage.lanes.episodes[lanes], stage.lanes.lengths[lanes], {})
    apply = functools.partial(stage.clear, lanes, keep_metadata=keep_metadata)
    return in_turn(committer.lock, _commit, stage, committer, ended, [], apply)


def _commit(
    stage: Stage, committer: Committer, ended: _Ended, whole: Sequence[Finished], apply: Callable[[], None]
) -> torch.Tensor:
    """Commit the episodes that `ended` and then the `whole` ones, and `apply` that to the stage."""
    finished = [stage.finished(*ended), *whole] if len(ended.lanes) else whole
    count = sum(len(episodes.lengths) for episodes in finished)
    before = committer.head
    try:
        if finished:
            committer.append(finished)
        apply()
    except BaseException:
        committed = committer.head.episodes - before.episodes
        if committed == count:
            apply()
        else:
            stage.clear(ended.lanes[:committed])
        stage.is_in_doubt |= committed > 0
        raise
    stage.numbering.commits.append((ended.episodes, before.stop + ended.lengths.cumsum() - ended.lengths))
    stage.delete_frames(ended.episodes)
    return step_numbers(before.stop, committer.head.stop)


def step_numbers(start: int, stop: int) -> torch.Tensor:
    return torch.from_numpy(np.arange(start, stop))
