"""A buffer takes on the data spec of its first episodes, and refuses later ones that conflict with it."""

import dataclasses
import itertools
from collections.abc import Sequence

from lerobot_rl.spec.data_spec import DataSpec
from lerobot_rl.store.episode_store import EpisodeStore


def admit(store: EpisodeStore, specs: Sequence[DataSpec], source: str) -> None:
    """Before steps with these specs are written. The caller holds the write lock."""
    for first, second in itertools.combinations(specs, 2):
        first.check_fits(second, ("one episode", "another"), "Write them to separate buffers.")
    stored = spec = store.data_spec
    is_settled = bool(store.numbers.stop)
    for new in specs:
        if is_settled:
            new.check_fits(spec, (source, str(store.root)), "Record as it was recorded, or into a new folder.")
            spec = _with_shared_limits(spec, new)
        elif new.conflict(spec, ("", "")):  # with a start that stored nothing
            spec = new
        else:
            spec = new.completed_by(spec)
        is_settled = True
    if spec != stored:
        others = {name: value for name, value in store.metadata.items() if name not in stored.to_json()}
        store.write_metadata(others | spec.to_json())


def _with_shared_limits(stored: DataSpec, new: DataSpec) -> DataSpec:
    """Once an arm with `any_calibration` has added its episodes, no one calibration may hold for all."""
    return stored.uncalibrated() if stored.recalibration(dataclasses.replace(new, any_calibration=False)) else stored
