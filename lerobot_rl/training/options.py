"""How long a run is, how its updates keep pace with its collection, and how a reward classifier is trained."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Annotated

from lerobot_rl.errors import ConfigError, check_count, check_flag, check_known, check_number, spelled

BATCH_SIZE = 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    """The periods are in updates. The one invariant of a run is `updates <= updates_allowed(env_steps)`."""

    offline_steps: Annotated[int, "updates on the dataset alone, if there is one"] = 5000
    online_steps: Annotated[int, "env steps to collect afterwards"] = 0
    warmup_steps: Annotated[int, "how many of those are random, with no updates"] = 0
    normalise_by_warmup: Annotated[bool, "without a dataset, scale observations by those of the warm-up"] = False
    replay_ratio: Annotated[float, "updates for each of the others: the update-to-data ratio"] = 1.0
    prior_share: Annotated[float, "of each online batch, from the dataset and the interventions"] = 0.5
    takeover_share: Annotated[float | None, "of an offline run's batches; 0.5 for a clone in init_from"] = None
    batch_size: Annotated[int | None, "by default 256, or 32 for flow from cameras"] = None
    log_every: Annotated[int, "updates per row of metrics.csv"] = 50
    checkpoint_every: Annotated[int, "updates"] = 5000

    def __post_init__(self) -> None:
        for name in ("offline_steps", "online_steps", "warmup_steps"):
            check_count(name, getattr(self, name), least=0)
        for name in ("log_every", "checkpoint_every"):
            check_count(name, getattr(self, name))
        check_count("batch_size", self.samples_a_batch)
        if check_flag("normalise_by_warmup", self.normalise_by_warmup) and not self.warmup_steps:
            raise ConfigError("normalise_by_warmup needs warmup_steps: enough for some tens of episodes.")
        check_number("replay_ratio", self.replay_ratio, above=0)
        check_number("prior_share", self.prior_share, least=0, most=1)
        check_number("takeover_share", self.takeover_share or 0, least=0, most=1)
        if not self.updates:
            raise ConfigError(
                "There is nothing to do: set offline_steps with a dataset, or online_steps past warmup_steps."
            )

    @property
    def samples_a_batch(self) -> int:
        return BATCH_SIZE if self.batch_size is None else self.batch_size

    @property
    def updates(self) -> int:
        return self.updates_allowed(self.online_steps)

    def updates_allowed(self, env_steps: int) -> int:
        after_warmup = max(min(env_steps, self.online_steps) - self.warmup_steps, 0)
        return self.offline_steps + math.floor(self.replay_ratio * after_warmup)


def checked_reward(reward: object) -> str | dict[str, float] | None:
    """The option `reward`, in one spelling."""
    if isinstance(reward, Mapping):
        check_known(reward, ("scale", "shift"), "reward has no option")
        scale = check_number("reward.scale", reward.get("scale", 1), above=0)
        return {"scale": scale, "shift": check_number("reward.shift", reward.get("shift", 0))}
    if reward is None:
        return None
    name = spelled(str(reward))
    if name not in ("success", "recorded"):
        raise ConfigError(f"reward must be 'success', 'recorded', or a dict of scale and shift; not {reward!r:.80}.")
    return name


@dataclasses.dataclass(frozen=True, kw_only=True)
class HindsightOptions:
    share: Annotated[float, "of the samples get a goal that their episode achieved; 0.8 is usual for a goal env"] = 0.0
    strategy: Annotated[str, "where that goal is from: a future step, the final one, or any of the episode"] = "future"
    reward: Annotated[str, "env: its compute_reward; from Python, hindsight can be any Hindsight"] = "env"

    def __post_init__(self) -> None:
        check_number("hindsight.share", self.share, least=0, most=1)
        check_known([self.strategy], ("future", "final", "episode"), "Hindsight has no strategy")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassifierOptions:
    false_positives: Annotated[float, "the share of failed episodes that may end as successes"] = 0.01
    frames: Annotated[int, "in a row that must look like success"] = 3
    doubt: Annotated[int, "frames before a flagged success that count as neither"] = 3
    steps: Annotated[int, "updates"] = 2000
    backbone: Annotated[str | bool | None, "true for ResNet-18, a Hub name or a folder, or null for a small CNN"] = True
    stages: Annotated[int | None, "with the agent's backbone and stages, a frame is encoded once for both"] = None

    def __post_init__(self) -> None:
        check_number("false_positives", self.false_positives, above=0, most=1)
        check_count("frames", self.frames)
        check_count("doubt", self.doubt, least=0)
        check_count("steps", self.steps)
