"""What ties imported episodes to their source: its parts, where their labels are, and what each episode held."""

import dataclasses
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from lerobot_rl import durable
from lerobot_rl.errors import StorageError

FORMAT = "lerobot_rl source link"
VERSION = 1
LINK, CONTENTS = "source.link", "source.episodes"

CONTENT = np.dtype(
    [
        ("part", "<i8"),
        ("number", "<i8"),  # within its part
        ("first", "<i8"),  # its first row, or in a buffer its first stored step
        ("rows", "<i8"),
        ("actions", "<u8"),  # these four are hashes
        ("states", "<u8"),  # 0 if it has no small observations
        ("task", "<u8"),
        ("rest", "<u8"),  # its rewards, its success and a frame of each camera
        ("acts", "<i8"),  # whether its actions ever change
    ]
)
"""An episode as its file has it, before any option changes its values."""


class Part(NamedTuple):
    """A file or a folder that one reader takes."""

    path: str  # with links resolved
    digest: str  # of its bytes; of a buffer, its id
    places: list[tuple[str, str]]  # each log that may have its labels, with its name there. Edits go to the first.
    is_bundled: bool = False  # with this package, whose folders are not to be written in
    is_buffer: bool = False


@dataclasses.dataclass(frozen=True)
class Link:
    parts: list[Part]
    contents: np.ndarray  # a `CONTENT` for each episode
    cutting: str  # the options that decide where episodes begin and end
    layout: str  # those that decide which columns are hashed
    is_partial: bool  # whether options left episodes out
    numbers: list[int] | None = None  # the source's for each stored episode, unless they are the same
    refusal: str | None = None  # why it cannot be edited; its source's edits are then built in

    def write(self, root: Path) -> None:
        """Into a draft."""
        fields = {name: value for name, value in vars(self).items() if name != "contents"}
        self.contents.tofile(root / CONTENTS)
        durable.write_json(root / LINK, {"format": FORMAT, "version": VERSION, "episodes": len(self.contents)} | fields)

    @classmethod
    def read(cls, root: Path) -> Self | None:
        """None unless this is the cache of an import."""
        if not (root / LINK).exists():
            return None
        record = durable.read_json(root / LINK)
        durable.check_version(record, FORMAT, VERSION, root / LINK)
        try:
            contents = np.fromfile(root / CONTENTS, CONTENT).reshape(record["episodes"])
            fields = {field.name: record[field.name] for field in dataclasses.fields(cls) if field.name != "contents"}
            fields["parts"] = [Part(*part) for part in record["parts"]]
            return cls(contents=contents, **fields)
        except (OSError, KeyError, TypeError, ValueError) as error:
            raise StorageError(f"{root / LINK} is damaged. Delete {root} to have it imported again.") from error
