"""What an agent's critics make of each step of an episode, for the review page."""

import threading
from typing import Any

import numpy as np
import torch

from lerobot_rl.agents.base import Agent
from lerobot_rl.agents.make import name_of
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.errors import ConfigError, LeRobotRLError
from lerobot_rl.inspection.details import plot_of
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.spec.data_spec import DataSpec
from lerobot_rl.spec.episode import EPISODE, FRAME_ID

_STEPS_AT_ONCE = 128
_FOR_LEARNING = ("transform", "sampler", "returns_to_go")  # of an agent's sampling options


def check_has_critics(agent: Agent) -> None:
    kind = type(agent)
    if kind.q is Agent.q or kind.value is Agent.value:
        raise ConfigError(
            f"The checkpoint's agent, '{name_of(agent)}', has no critics, so there are no values to plot. "
            "Give one that learned from rewards, or leave out checkpoint=."
        )


def check_fits(agent: Agent, replay: ExperienceReplay) -> None:
    advice = "Review data like that which it was trained on, or leave out checkpoint=."
    agent.spaces.check_fits(Spaces.of_dataset(replay), ("the checkpoint", "the dataset"), advice)


class EpisodeValues:
    """The agent is this object's from now on: it is made to sample every step, and without random shifts."""

    def __init__(self, agent: Agent, replay: ExperienceReplay) -> None:
        agent.leaves_out = ()
        for option in _FOR_LEARNING:
            agent.sampling.pop(option, None)  # type: ignore[misc]
        self._agent = agent
        self._replay = replay
        self._view: ExperienceReplay | None = None
        self._lock = threading.Lock()

    def added_to(self, details: dict[str, Any], number: int) -> dict[str, Any]:
        """An episode's details, with the values as the first plot, or with a note that says why there are none."""
        try:
            with self._lock:
                values = self._along(number, details["first"], details["length"])
        except LeRobotRLError as error:
            notes = [details["note"], f"The checkpoint's values cannot be plotted. {error}"]
            return details | {"note": " ".join(filter(None, notes))}
        if np.isnan(values).all():
            return details
        plot = plot_of("values", values, DataSpec()) | {"names": ["V(s)", "Q(s, a)"]}
        return details | {"plots": [plot, *details["plots"]]}

    def _along(self, number: int, first: int, length: int) -> np.ndarray:
        """`[length, 2]`. Steps that were trimmed or dropped have NaN."""
        agent = self._agent
        if self._view is None:
            check_fits(agent, self._replay)
            self._view = agent.view(self._replay)
        values = np.full((length, 2), np.nan, np.float32)
        if not len(self._view):
            return values
        positions = np.flatnonzero(self._view[EPISODE].numpy() == number).tolist()
        for start in positions[::_STEPS_AT_ONCE]:
            steps = self._view[start : min(start + _STEPS_AT_ONCE, positions[-1] + 1)]
            both = torch.cat([agent.value(steps), agent.q(steps)], 1).numpy(force=True)
            is_its = (steps[EPISODE].flatten() == number).numpy()  # a writer's evictions move the positions
            values[steps[FRAME_ID].flatten().numpy()[is_its] - first] = both[is_its]
        return values
