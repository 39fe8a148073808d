"""A residual on a base that is only ever asked to act. What it proposed is stored with each step.

No update runs such a base, and no old episode is shown to it, so it may be large, random, or on another machine.
"""

import torch
from tensordict import TensorDictBase
from torch import nn

from lerobot_rl.agents.bases import ActingBase
from lerobot_rl.agents.chunks import replaced
from lerobot_rl.agents.contract import must_replan, prepare
from lerobot_rl.agents.policy import is_exploring
from lerobot_rl.agents.residual.columns import STEPS_AT_ONCE, BasePolicyColumns
from lerobot_rl.agents.residual.policy import Corrector
from lerobot_rl.agents.residual.settings import ResidualSettings
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.spec.episode import ACTION, Key
from lerobot_rl.store.episode_store import EpisodeStore

BASE_ACTION: Key = ("base_action",)


class StoredResidualPolicy(nn.Module):
    """The base acts as it would alone, and a correction is added that is chosen anew every `hold` steps.

    A robot that is held for a late chunk gets no correction.
    """

    stored_outputs = (BASE_ACTION,)  # see `contract.stored_outputs`
    known_tasks = ()

    def __init__(self, base: ActingBase, spaces: Spaces, settings: ResidualSettings) -> None:
        super().__init__()
        self.in_keys = list(spaces.observations)
        self.out_keys = [ACTION, BASE_ACTION]
        self.base = base
        self.corrector = Corrector(spaces, base.feature_size, settings)
        self._noise = settings.noise
        self._ages = torch.zeros(0, dtype=torch.int64)  # for each env, the steps that it has played on end
        self._corrections = torch.zeros(0)

    def prepare_to_act(self) -> None:
        prepare(self.base.policy)

    def reset(self) -> None:
        self.base.policy.reset()  # type: ignore[operator]
        self._ages = self._ages[:0]

    @torch.no_grad()
    def forward(self, step: TensorDictBase) -> TensorDictBase:
        steps = step.reshape(-1)
        if must_replan(steps) is None:  # nothing says that these steps follow the last
            self.reset()
        move = self.base.move(steps)
        actions = move.action
        if move.is_held:
            self._ages = self._ages[:0]
        else:
            actions = self._corrected(steps, actions.to(self.corrector.bound))
        device = step[self.in_keys[0]].device
        step.set(BASE_ACTION, move.proposed.reshape(*step.shape, -1).to(device, torch.float32))
        return step.set(ACTION, actions.reshape(*step.shape, -1).to(device))

    def _corrected(self, steps: TensorDictBase, proposed: torch.Tensor) -> torch.Tensor:
        if len(self._ages) != len(steps):
            self._ages = torch.zeros(len(steps), dtype=torch.int64)
            self._corrections = torch.zeros_like(proposed)
        afresh = must_replan(steps)
        if afresh is not None:
            self._ages = self._ages.where(~afresh, 0)
        due = self._ages % int(self.corrector.hold) == 0
        if due.any():
            states = torch.cat([self.base.features(steps).to(proposed), proposed], 1)
            corrections = self.corrector(states, self._noise if is_exploring(self) else 0.0)
            self._corrections = replaced(self._corrections, due, corrections[due])
        self._ages = self._ages + 1
        return self.corrector.corrected(proposed, self._corrections)


class StoredColumns(BasePolicyColumns):
    """An episode without proposals, such as a demonstration, counts as one in which the base proposed what was done.

    That is a true transition all the same: the critics score a proposal and its correction together.
    """

    def _states(self, store: EpisodeStore, episode: TensorDictBase) -> torch.Tensor:
        proposed = episode.get(BASE_ACTION, None)
        if proposed is None:
            proposed = episode[ACTION]
        proposed = torch.cat([proposed, proposed[-1:]]).float()  # the base never saw the last observation
        parts = self._observations(episode).split(STEPS_AT_ONCE)
        features = torch.cat([self._base.features(steps) for steps in parts])
        return torch.cat([features, proposed], 1).to(self._corrector.bound)
