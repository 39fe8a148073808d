"""What lies beside a file and belongs to it: Minari's metadata, and the rate and the videos of LeRobot 1.x."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from lerobot_rl.data.options import ImportOptions, Report
from lerobot_rl.data.readers import lerobot_v1, minari
from lerobot_rl.data.recording import Recording

_TABLES = {".arrow", ".parquet", ".pth"}


def neighbours_of(part: Path) -> list[Path]:
    """The files and folders outside a part that its import may read."""
    if part.suffix in _TABLES:
        root = lerobot_v1.root_of(part)
        is_v1 = (root / lerobot_v1.INFO).is_file() or part.parent.name == "train" or part.name == "data_dict.pth"
        places = [root / lerobot_v1.INFO, root / lerobot_v1.VIDEOS] if is_v1 else []
        return [place for place in places if place.exists()]
    metadata = minari.metadata_file(part) if part.is_file() else None
    return [metadata] if metadata else []


def with_neighbours(
    part: Path, recordings: Iterable[Recording], options: ImportOptions, report: Report
) -> Iterable[Recording]:
    """A list stays a list, so that it need not be read again."""
    if part.suffix in _TABLES and part.is_file():
        completed: Iterator[Recording] = (
            each for one in recordings for each in lerobot_v1.completed(part, one, options, report)
        )
    elif minari.may_be_dataset(part):
        completed = _of_minari(part, recordings)
    else:
        return recordings
    return list(completed) if isinstance(recordings, list) else completed


def _of_minari(part: Path, recordings: Iterable[Recording]) -> Iterator[Recording]:
    data_spec = None
    for number, recording in enumerate(recordings):
        if number == 0:
            data_spec = minari.data_spec_of(part, recording)
        yield recording if data_spec is None else minari.completed(recording, data_spec)
