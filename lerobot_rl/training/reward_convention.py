"""One convention for the rewards of the prior data and of the env. What was recorded stays as it is."""

import math
from collections.abc import Callable, Mapping

import numpy as np
import torch
from tensordict import TensorDictBase

from lerobot_rl.errors import ConfigError
from lerobot_rl.replay.buffer import Compute, ExperienceReplay
from lerobot_rl.replay.mix import Dataset
from lerobot_rl.replay.outcomes import AS_JUDGED
from lerobot_rl.replay.transformed import sampled_values, transformed_keys
from lerobot_rl.spec.episode import REWARD, SUCCESS

_EPISODES_AT_THE_TOP = 2  # in which an env pays only the data's higher reward, before that counts as its ordinary one


def with_reward(
    replay: ExperienceReplay,
    reward: str | Mapping[str, float] | None,
    whose: str,
    tells_success: Callable[[], bool] = bool,
) -> ExperienceReplay:
    """A view that serves the rewards that the option `reward` asks for. `tells_success` is asked of an env."""
    if reward in (None, "recorded"):
        return replay
    if REWARD in transformed_keys(replay):
        raise ConfigError(f"A transform changes the rewards of {whose}, and so would reward=. Leave one of them out.")
    source: Compute | None = _recorded
    origin = AS_JUDGED
    derived = replay.derivation_of(REWARD)
    if derived:  # which the new column would not see, as it has the same key
        source = derived.compute
        origin = f"{derived.producer} {derived.function}"
    if source is None:
        raise ConfigError("reward= needs the function of this dataset's derived rewards. Give that to derive.")
    view = replay.view()
    if isinstance(reward, Mapping):
        scale, shift = reward["scale"], reward["shift"]
        producer = f"{origin}, times {scale!r} plus {shift!r}"
        view.derive(REWARD, lambda episode: source(episode) * scale + shift, producer=producer, trust_producer=True)
    else:
        successes = _SuccessReward(replay, source, whose, tells_success)
        view.derive(REWARD, successes, producer=f"{origin}, success by {successes.evidence}", trust_producer=True)
    return view


def _recorded(episode: TensorDictBase) -> torch.Tensor:
    return episode[REWARD]


class _SuccessReward:
    """Success is what the flags say. Data that never sets one shows it by the higher of its two rewards."""

    def __init__(
        self, replay: ExperienceReplay, source: Compute, whose: str, tells_success: Callable[[], bool]
    ) -> None:
        self._source = source
        self._whose = whose
        self._tells_success = tells_success
        self._has_flags = False
        self._ordinary = math.inf
        if len(replay):
            self._has_flags = not replay.has_rewards or bool(replay.statistics([SUCCESS])[SUCCESS]["max"])
        if len(replay) and not self._has_flags:
            self._ordinary = float(replay.statistics([REWARD])[REWARD]["min"])
        self.evidence = "flags" if self._has_flags else f"rewards above {self._ordinary!r}"

    def __call__(self, episode: TensorDictBase) -> torch.Tensor:
        flags = episode[SUCCESS]
        if self._has_flags or self._tells_success() or flags.any():
            return flags.float()
        rewards = torch.as_tensor(self._source(episode))
        self._ordinary = min(self._ordinary, float(rewards.min()))
        if len(rewards[rewards > self._ordinary].unique()) > 1:
            raise ConfigError(
                f"reward=success needs to know where {self._whose} succeeds, but that sets no success flag, and its "
                "rewards are not sparse. Mark the successes with `edit`, or have the env report them in its info."
            )
        return (rewards > self._ordinary).float()


class SparseRewardCheck:
    """Compares each collected episode with the prior data, if that has just two rewards.

    `prior` has been scaled and shifted already, and the episodes have not.
    """

    def __init__(self, prior: Dataset, scale: float = 1.0, shift: float = 0.0) -> None:
        self._scale, self._shift = scale, shift
        self._theirs = sampled_values(prior, REWARD, most=2)
        self._ours = np.zeros(0, np.float32)
        self._episodes = self._steps = self._penalties = 0

    def __call__(self, episode: TensorDictBase) -> None:
        if self._theirs is None or len(self._theirs) < 2:
            return
        self._episodes += 1
        rewards = episode[REWARD].numpy(force=True) * self._scale + self._shift
        self._steps += len(rewards)
        self._penalties += int((rewards < self._theirs[0] - 1e-4 * np.ptp(self._theirs)).sum())
        self._ours = np.union1d(self._ours, rewards)
        if not self._agrees(self._theirs):
            raise ConfigError(
                f"The dataset's sparse rewards are {_in_words(self._theirs)}, but the env's are "
                f"{_in_words(self._ours)}, so one critic would learn two tasks. reward=success gives both 1 for a "
                "success and 0 otherwise; reward=recorded takes them as they are."
            )
        self._ours = self._ours[np.isclose(self._ours[:, None], self._theirs, rtol=1e-4).any(1)]

    def _agrees(self, theirs: np.ndarray) -> bool:
        shared = np.isclose(self._ours[:, None], theirs, rtol=1e-4)
        if not shared[:, 0].any():
            return bool(shared.any(1).all()) and self._episodes < _EPISODES_AT_THE_TOP
        # The demonstrations may never earn a penalty, but what most steps get is none.
        return bool((shared.any(1) | (self._ours < theirs[0])).all()) and 2 * self._penalties <= self._steps


def _in_words(values: np.ndarray) -> str:
    if len(values) > 3:
        return f"from {values[0]:g} to {values[-1]:g}"
    return " and ".join(f"{value:g}" for value in values)
