"""A source's labels as an import meets them: gathered from wherever they are, and built in where there is no cache."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from lerobot_rl.spec.episode import DONE, REWARD, SUCCESS, Columns
from lerobot_rl.spec.metadata import EpisodeMetadata, split_metadata
from lerobot_rl.store.labels.edit import UNEDITED, Edit
from lerobot_rl.store.labels.history import Step
from lerobot_rl.store.sources import notes
from lerobot_rl.store.sources.followed import state_of
from lerobot_rl.store.sources.labels import SourceLabels
from lerobot_rl.store.sources.link import Link, Part
from lerobot_rl.store.sources.places import Places, key_of
from lerobot_rl.store.sources.strays import adopt, find_strays
from lerobot_rl.store.sources.writing import writing


def may_have_labels(parts: Sequence[Part]) -> bool:
    """Without reading their episodes."""
    places = Places(parts)
    logs = (path for place in places for path in place.logs() if not parts[min(place.names)].is_buffer)
    return any(map(state_of, logs)) or bool(find_strays(places, is_new=True))


def state_of_logs(parts: Sequence[Part]) -> str:
    """Differs once any of their logs does."""
    logs = sorted({path for place in Places(parts) for path in place.logs()})
    return key_of(repr([(path, state) for path in logs if (state := state_of(path))]))


def gather(source: SourceLabels, *, is_new: bool = True, announce: bool = False) -> None:
    """Bring it up to date, with any logs that have come apart from its files."""
    adopt(source, find_strays(source.places, is_new=is_new, announce=announce))
    source.refresh()
    edited = {episode for step in source.steps for episode in step.edits}
    parts = np.unique(source.link.contents["part"][list(edited)])
    notes.remember(source.link.parts[part] for part in parts.tolist())


def add_steps(link: Link, steps: Iterable[Step]) -> None:
    """Write into the logs those of these earlier edits that they lack."""
    source = SourceLabels(link)
    gather(source)
    known = {(step.id, episode) for step in source.steps for episode in step.edits}
    missing = []
    for step in steps:
        edits = {episode: edit for episode, edit in step.edits.items() if (step.id, episode) not in known}
        if edits:
            missing.append(step._replace(edits=edits))
    if missing:
        with writing(source, {episode for step in missing for episode in step.edits}) as writer:
            writer.write(missing)


class SourceEdits:
    """Builds a source's edits into its episodes as those are read, in the order in which they were linked."""

    UNMATCHED = "edits that match no episode: it was removed or has changed"

    def __init__(self, link: Link | None = None) -> None:
        self._edits: Mapping[int, Edit] = {}
        self.unmatched = 0
        if link:
            source = SourceLabels(link)
            gather(source)
            is_file = [not part.is_buffer for part in link.parts]  # a buffer's reader builds in its edits
            parts = link.contents["part"]
            self._edits = {episode: edit for episode, edit in source.edits().items() if is_file[parts[episode]]}
            self.unmatched = source.count_unmatched()
        self._count = 0
        self._usual_reward = 0.0

    def __bool__(self) -> bool:
        return bool(self._edits or self.unmatched)

    @property
    def has_success(self) -> bool:
        return any(edit.success for edit in self._edits.values())

    def apply(self, episode: Columns) -> Columns | None:
        """The next episode as it is edited, or None if it is dropped."""
        edit = self._edits.get(self._count, UNEDITED)
        self._count += 1
        length = len(episode[DONE])
        if length > 1 and REWARD in episode:
            self._usual_reward = -1.0 if episode[REWARD][0, 0] == -1 else 0.0
        if not edit:
            return episode
        if edit.dropped or edit.start >= length:
            return None
        edit = edit.resolved(episode, 0, lambda: self._usual_reward)
        succeeded = episode[SUCCESS][:, 0]
        metadata = edit.with_judgement(split_metadata(episode)[1], succeeded[-1] and not succeeded[: edit.stop][-1])
        episode = edit.applied(episode, 0) | metadata.columns(length)
        if edit.task is not None:
            episode = episode | EpisodeMetadata(edit.task).columns(length)
        return {key: column[edit.start : edit.stop] for key, column in episode.items()}
