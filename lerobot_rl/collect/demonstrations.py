"""Recording episodes into a buffer, and a scripted operator that may be made as poor as a person."""

import logging
from collections.abc import Iterable

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase
from tqdm.auto import tqdm

from lerobot_rl.agents.contract import IS_INIT
from lerobot_rl.collect.episodes import is_unjudged
from lerobot_rl.collect.policies import Policy
from lerobot_rl.collect.rollout import episode_seeds, late_steps, rollout
from lerobot_rl.envs.make import make_expert
from lerobot_rl.errors import ConfigError, check_number
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.signals import StopRequest
from lerobot_rl.spec.episode import SUCCESS
from lerobot_rl.spec.metadata import Task

log = logging.getLogger(__name__)

_CUBE, _HOLE = ("info", "cube_position"), ("info", "hole_position")


class ScriptedOperator:
    """The expert of one of our own envs, for a single env.

    `noise` is the standard deviation that is added to each action. `misjudge` is that of the operator's error about
    where on the table the cube or the hole is, in metres, which lasts for an episode.
    """

    def __init__(self, name: str, env: EnvBase, *, noise: float = 0.0, misjudge: float = 0.0) -> None:
        self._target = next((key for key in (_HOLE, _CUBE) if key in env.observation_keys), None)
        self._expert = make_expert("so101_insert" if self._target == _HOLE else name)  # also behind an emulator
        if not set(self._expert.in_keys) <= set(env.observation_keys):
            raise ConfigError("The scripted expert cannot see a real cube. Pass teleop=keyboard, gamepad or leader.")
        self._actions = env.action_spec
        self._noise = check_number("noise", noise, least=0)
        self._misjudge = check_number("misjudge", misjudge, least=0)
        if misjudge and self._target is None:
            raise ConfigError(f"'{name}' has no cube or hole to misjudge. Make its expert poorer with noise instead.")
        self._error = torch.zeros(3)

    def __call__(self, step: TensorDictBase) -> TensorDictBase:
        if step[IS_INIT].any():
            self._error[:2] = self._misjudge * torch.randn(2)
        believed = step.copy()
        if self._target:
            believed.set(self._target, step[self._target] + self._error)
        action = self._expert(believed)["action"]
        return step.set("action", self._actions.project(action + self._noise * torch.randn_like(action)))


def record(
    env: EnvBase,
    policy: Policy | None,
    replay: ExperienceReplay,
    count: int,
    seed: int,
    stop: StopRequest,
    task: Task | None = None,
) -> list[bool | None]:
    """Add `count` episodes with starts that the buffer has not had, step by step. Returns their successes."""
    seed = next(episode_seeds(seed, first=replay.episodes_written))
    episodes = rollout(env, policy, count, seed=seed, stop=lambda: bool(stop), replay=replay, frames=False, task=task)
    return follow_recording(episodes, count)


def follow_recording(episodes: Iterable[TensorDictBase], count: int) -> list[bool | None]:
    """Show the progress of episodes that are stored by the time that they come.

    Returns whether each succeeded, or None if it is unjudged.
    """
    successes: list[bool | None] = []
    for episode in tqdm(episodes, "Recording", count, leave=False, disable=None):
        successes.append(None if is_unjudged(episode) else bool(episode[SUCCESS].any()))
        if late := late_steps(episode):
            log.warning("%d of that episode's %d steps were late. Its timestamps say when.", late, len(episode))
    return successes
