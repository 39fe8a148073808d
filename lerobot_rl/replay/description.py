"""The meaning of what a buffer or a view of it serves."""

import dataclasses

import numpy as np

from lerobot_rl.episode import ACTION, STATE, Key, as_key, key_name
from lerobot_rl.meaning import Meaning
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.meanings import admit, stored_in
from lerobot_rl.replay.sampling.gather import Pick

_STARTS = 100  # that are enough to find a typical one
_MOST_DROOP = 5  # degrees or percent; an action that is further from the state is a move


def recorded_meaning(replay: ExperienceReplay) -> Meaning:
    """Less what the buffer's transforms change, and before a view's `crop` and `resize`."""
    meaning = stored_in(replay.storage.folder)
    return meaning.without(list(map(key_name, transformed_keys(replay))))


def with_home(meaning: Meaning, replay: ExperienceReplay, episode: int | None = None) -> Meaning:
    """Where a leader drove the joints, episodes began wherever it was. So `home` is the most typical of their starts.

    Given an `episode`'s position, it is that one's. A loaded joint rests below its goal, and would sink as far again
    if it were sent to where it was measured. So in LeRobot's units, `home` leans toward the first action.
    """
    numbers = replay.storage.episode_numbers()
    if not (
        meaning.env.get("leader") and meaning.env.get("control") == "joints" and numbers and STATE in replay.schema
    ):
        return meaning
    chosen = numbers[:: max(len(numbers) // _STARTS, 1)] if episode is None else [numbers[episode]]
    with replay.storage.folder.lock:
        firsts = replay.storage.folder.snapshot.episodes_numbered(np.array(chosen))["start"]
        steps = replay.storage.read(Pick(firsts), keys=[STATE, ACTION])
    starts = steps[STATE][:, : replay.schema[ACTION].shape[0]]
    typical = np.abs(starts - np.median(starts, axis=0)).sum(axis=1).argmin()  # an average may be no pose at all
    home = starts[typical]
    if meaning.units.get("action") and meaning.units["action"] == meaning.units.get("observation.state"):
        home = steps[ACTION][typical].clip(home - _MOST_DROOP, home + _MOST_DROOP)
    return dataclasses.replace(meaning, env=meaning.env | {"home": home.tolist()})


def sampled_meaning(replay: ExperienceReplay) -> Meaning:
    meaning = recorded_meaning(replay)
    for framing in replay.storage.derived.framings():
        boxes = framing.boxes([key for key, field in replay.schema.items() if field.is_image])
        meaning = meaning.framed({key[-1]: box for key, box in boxes.items()}, framing.resize)
    return meaning


def transformed_keys(replay: ExperienceReplay) -> set[Key]:
    """The keys that a buffer's transforms write. Statistics and features of what is stored do not apply to them."""
    return {as_key(key) for transform in replay.transform for key in transform.out_keys or ()}


def prepare_for(replay: ExperienceReplay, meaning: Meaning, source: str) -> None:
    """Before episodes with this meaning are written: a new buffer takes it on, and any other must not conflict."""
    admit(replay.storage.folder, replay.writer, meaning, source)
