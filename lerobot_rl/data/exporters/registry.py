"""The formats that `convert` writes."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

from lerobot_rl import durable
from lerobot_rl.config.registry import Registry
from lerobot_rl.data.dataset import load_dataset
from lerobot_rl.data.episodes import read_episodes
from lerobot_rl.data.exporters.lerobot import lerobot_units, write_lerobot
from lerobot_rl.data.exporters.lerobot_layout import Layout, further_columns, layout_of
from lerobot_rl.data.exporters.outcomes import with_outcomes
from lerobot_rl.data.exporters.xarm import write_xarm
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.readers.registry import is_read_as_buffer
from lerobot_rl.data.writes import Room, decoded_bytes, stored_bytes, with_progress, write_buffer
from lerobot_rl.errors import ConfigError
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.store.episode_store import EpisodeStore


@dataclasses.dataclass(frozen=True)
class Export:
    """What is to be written. `name` is the destination's, and `task` replaces every episode's."""

    parts: Sequence[Path]
    options: ImportOptions
    name: str
    task: str
    video: bool | None
    like: Layout | None = None  # which a LeRobotDataset must have
    copies: Collection[Path] = ()  # the parts that were made for this export alone

    @property
    def buffers(self) -> list[Path]:
        return [part for part in self.parts if is_read_as_buffer(part)]


@dataclasses.dataclass(frozen=True)
class Exporter:
    """`write` fills a draft, which becomes the destination once it is whole, and returns what it could not keep."""

    write: Callable[[Export, Path], list[str]]
    suffixes: tuple[str, ...] = ()  # of the destinations for which it is the default
    requires: tuple[str, str] | None = None  # a module, and the extra that installs it


def register_exporter(
    name: str, write: Callable[[ExperienceReplay, Path], Iterable[str] | None], *, suffix: str | None = None
) -> None:
    """Teach `convert` to write a format.

    Args:
        name: Chooses it, as `format=name`.
        write: `write(dataset, path)` gets the sources as one read-only buffer, with the import's options applied, and
            makes a file or a folder at `path`. It may return phrases that say what it could not keep. The destination
            appears only once it has returned.
        suffix: A destination whose name ends with this gets the format by default.

    Example:
        ```python
        import numpy as np

        def write_actions(dataset, path):
            np.savetxt(path, dataset["action"])
            return ["everything but the actions"]

        lr.register_exporter("actions", write_actions, suffix=".actions")
        lr.convert({"observations": [[0.0], [0.1]], "actions": [[0.1]]}, "demos.actions")
        ```
    """

    def write_from_buffer(export: Export, draft: Path) -> list[str]:
        with durable.scratch_for(draft.with_name(export.name)) as scratch:
            buffer = Path(scratch, "source")
            losses = _write_buffer(export, buffer)
            written = Path(scratch, "destination", export.name)  # by its own name: NumPy and others go by the suffix
            written.parent.mkdir()
            losses += _phrases(write(_with_rewards(buffer), written))
            if not written.exists():
                raise ConfigError(f"The exporter '{name}' must make a file or a folder at the path that it is given.")
            written.rename(draft)
        return losses

    EXPORTERS.register(name, Exporter(write_from_buffer, (suffix.lower(),) if suffix else ()))


def _with_rewards(buffer: Path) -> ExperienceReplay:
    """An exact copy has its edits beside it, and rewards may follow from those."""
    is_labelled = any(edit.success for edit in EpisodeStore(buffer).edits.values())
    return load_dataset(buffer) if is_labelled else ExperienceReplay(buffer, read_only=True)


def _phrases(returned: object) -> list[str]:
    """Anything else, such as the count that a file's `write` returns, is passed over."""
    if isinstance(returned, str) or not isinstance(returned, Iterable):
        returned = [returned]
    return [phrase for phrase in returned if isinstance(phrase, str)]


def _write_buffer(export: Export, draft: Path) -> list[str]:
    store = EpisodeStore(draft)
    options = export.options
    only_selects = dataclasses.replace(options, episodes=None, drop=None, fps=None) == ImportOptions()
    losses = []
    if len(export.parts) == len(export.copies) == 1 and options == ImportOptions():
        export.parts[0].rename(draft)
    elif export.buffers == export.parts and only_selects and store.can_merge(export.parts, options.fps):
        losses = store.merge(export.parts, export.name, options, options.fps)
    else:
        importer = read_episodes(export.parts, options)
        groups = with_progress(importer, export.name, Room(draft.parent, stored_bytes), together=True)
        write_buffer(with_outcomes(groups, importer, export.parts, options), importer.report, draft, {})
        losses = [loss for part in dict.fromkeys(export.buffers) for loss in store.lacks_of(part)]
    if export.task:
        written = ExperienceReplay(draft, read_only=True)
        written.edit(written.episode_numbers(), task=export.task)
    return losses


def _write_xarm(export: Export, draft: Path) -> list[str]:
    importer = read_episodes(export.parts, export.options)
    room = Room(draft.parent, lambda episode: 2 * decoded_bytes(episode))  # frames wait in files beside it
    episodes = with_outcomes(with_progress(importer, export.name, room), importer, export.parts, export.options)
    return write_xarm(episodes, draft, importer.report.facts)


def _write_lerobot(export: Export, draft: Path) -> list[str]:
    options = dataclasses.replace(export.options, units=export.options.units or lerobot_units(export.buffers))
    own = layout_of(export.parts)
    if own and options.fps in (None, own.fps):
        kept = {name: name for name in further_columns(export.parts, own, options)}
        options = dataclasses.replace(options, keys=kept | dict(options.keys or {}) or None)
    importer = read_episodes(export.parts, options)
    episodes = with_progress(importer, export.name)  # with no check of room: the size of video is not known yet
    episodes = with_outcomes(episodes, importer, export.parts, options)
    facts = importer.report.facts
    return write_lerobot(episodes, draft, facts, task=export.task, video=export.video, layout=export.like or own)


EXPORTERS: Registry[Exporter] = Registry(
    "format",
    {
        "buffer": Exporter(_write_buffer),
        "xarm": Exporter(_write_xarm, suffixes=(".pkl", ".pickle")),
        "lerobot": Exporter(_write_lerobot, requires=("pyarrow", "lerobot")),
    },
)
