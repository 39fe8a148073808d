"""How long a run is, and how its updates keep pace with its collection."""

import dataclasses
import math

from lerobot_rl.errors import ConfigError, check_count, check_number


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    """The periods are in updates. The one invariant of a run is `updates <= updates_allowed(env_steps)`."""

    offline_steps: int = 0  # updates on the prior data alone
    online_steps: int = 0  # env steps
    warmup_steps: int = 0  # the first env steps, which are random and earn no updates
    replay_ratio: float = 1.0  # updates for each later env step
    prior_share: float = 0.5  # of each online batch
    batch_size: int = 256
    log_every: int = 50
    checkpoint_every: int = 5000
    eval_every: int | None = None

    def __post_init__(self) -> None:
        for name in ("offline_steps", "online_steps", "warmup_steps"):
            check_count(name, getattr(self, name), least=0)
        for name in ("batch_size", "log_every", "checkpoint_every"):
            check_count(name, getattr(self, name))
        if self.eval_every is not None:
            check_count("eval.every", self.eval_every)
        check_number("replay_ratio", self.replay_ratio, above=0)
        check_number("prior_share", self.prior_share, least=0, most=1)
        if not self.updates:
            raise ConfigError(
                "There is nothing to do: set offline_steps with a dataset, or online_steps past warmup_steps."
            )

    @property
    def updates(self) -> int:
        return self.updates_allowed(self.online_steps)

    def updates_allowed(self, env_steps: int) -> int:
        earning = max(min(env_steps, self.online_steps) - self.warmup_steps, 0)
        return self.offline_steps + math.floor(self.replay_ratio * earning)

    def evaluates_at(self, step: int) -> bool:
        """Whether a periodic evaluation is due. The last one is not periodic."""
        return self.eval_every is not None and 0 < step < self.updates and step % self.eval_every == 0
