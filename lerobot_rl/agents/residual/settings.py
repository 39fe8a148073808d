"""The settings of `residual`. This needs no torch, so that the command's help can list them."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any

from lerobot_rl.agents.settings import ValueSettings
from lerobot_rl.errors import ConfigError, check_count, check_number


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResidualSettings:
    base: Annotated[Any, "the base policy, which init_from fills in"] = None
    hold: Annotated[int | None, "steps for which a correction is kept; by default a demonstration's 50th"] = None
    bound: Annotated[Any, "the largest correction in the actions' units, or one each; by default from the data"] = None
    noise: Annotated[float, "of exploration: its standard deviation, as a share of the bound"] = 0.2
    feature_noise: Annotated[float | None, "on the base's features in updates, in deviations; 0.2 with cameras"] = None
    pull: Annotated[float, "how hard the correction is pulled toward none"] = 0.005
    ease_in: Annotated[int, "updates after actor_after, over which the pull falls from far higher to `pull`"] = 20000
    imitation: Annotated[float, "how hard it is pulled toward an operator's, where one took over"] = 0.2
    takeover_cost: Annotated[float, "the share of what follows an intervention that is not credited to the policy"] = (
        0.5
    )
    actor_after: Annotated[int, "online updates in which the critics warm up, before the actor starts"] = 2000
    trial_episodes: Annotated[int, "by which a policy is judged; with 0, checkpoints play the latest one"] = 16
    retrain_after: Annotated[int, "new episodes with a success or an intervention, before the base learns them"] = 15
    retrain_steps: Annotated[int, "updates of the base each time; 0 keeps it frozen"] = 2000
    actor_every: Annotated[int, "critic updates per actor update"] = 2
    discount: Annotated[float, "for each correction, and so for `hold` steps"] = 0.97
    n_step: Annotated[int, "corrections' worth of reward before bootstrapping"] = 3
    hidden: Annotated[Sequence[int], "the sizes of the layers"] = (128, 128)
    lr: Annotated[float, "the critics' learning rate"] = 5e-4
    actor_lr: float = 2e-4
    tau: Annotated[float, "how fast the target networks follow"] = 0.01
    critics: int = 2

    def __post_init__(self) -> None:
        ValueSettings(hidden=self.hidden, lr=self.lr, discount=self.discount, tau=self.tau, critics=self.critics)
        for name in ("actor_every", "n_step", "retrain_after"):
            check_count(name, getattr(self, name))
        for name in ("actor_after", "ease_in", "trial_episodes", "retrain_steps"):
            check_count(name, getattr(self, name), least=0)
        check_number("actor_lr", self.actor_lr, above=0)
        for name in ("noise", "pull", "imitation"):
            check_number(name, getattr(self, name), least=0)
        check_number("feature_noise", self.feature_noise or 0, least=0)
        check_number("takeover_cost", self.takeover_cost, least=0, most=1)
        if self.hold is not None:
            check_count("hold", self.hold)
        if self.bound is not None:
            bounds = self.bound if isinstance(self.bound, list | tuple) else [self.bound]
            if not sum(check_number("bound", bound, least=0) for bound in bounds):
                raise ConfigError(f"With bound={self.bound}, no action could be corrected.")
