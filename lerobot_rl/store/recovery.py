"""What a writer does first: keep the unfinished episodes of one that was killed."""

import logging

from lerobot_rl import durable
from lerobot_rl.errors import StorageError
from lerobot_rl.store import journal
from lerobot_rl.store.commit import Committer, Finished
from lerobot_rl.store.folder import BufferFolder
from lerobot_rl.store.layout import STREAMED

log = logging.getLogger(__name__)


def recover(folder: BufferFolder, committer: Committer) -> None:
    """Commit as truncated what the checksums vouch for in each abandoned journal.

    A journal that cannot be committed now, as on a full disk, is left for the next writer.
    """
    try:
        with committer.lock.mutex, durable.disk_errors(committer.action):
            committer.tidy()
            abandoned = committer.lock.abandoned(journal.identities(folder.root))
            episodes = [episode for name in abandoned if (episode := _salvage(folder, committer, name))]
            if episodes:
                _keep(folder, committer, episodes)
    except StorageError as error:
        log.warning("An earlier writer's unfinished episodes stay in %s: %s", folder.root / journal.FOLDER, error)


def _salvage(folder: BufferFolder, committer: Committer, identity: bytes) -> Finished | None:
    """A journal's episode. One that is stored already, or has no sound step, is deleted instead."""
    found = None if committer.knows((identity, STREAMED)) else journal.reopen(folder.root, identity)
    if found and (length := found.intact_length()):
        return Finished({}, {}, length, None, found, metadata=found.metadata())
    journal.delete(folder.root, identity)
    return None


def _keep(folder: BufferFolder, committer: Committer, episodes: list[Finished]) -> None:
    layouts = [episode.journal.layout for episode in episodes if episode.journal]
    layout = files.layout if (files := folder.files) else layouts[0]
    fitting = [
        episode
        for episode, its_layout in zip(episodes, layouts, strict=True)
        if its_layout == layout and episode.length <= folder.capacity
    ]
    if fitting:
        committer.append(fitting, layout)
        steps = sum(episode.length for episode in fitting)
        log.warning("%s: kept %d steps that an earlier writer left unfinished, as truncated.", folder.root, steps)
    if len(fitting) < len(episodes):
        raise StorageError("they do not fit this buffer's schema or capacity.")
