"""A LeRobot policy, local or served, as an agent that only acts."""

import functools
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn

from lerobot_rl.agents.ahead import PlanAhead
from lerobot_rl.agents.bases import PolicyOnly
from lerobot_rl.agents.contract import HOLDING_ACTION, IS_INIT, REAL_TIME, Move, Proposal, must_replan
from lerobot_rl.agents.lerobot.local import LocalModel
from lerobot_rl.agents.lerobot.model import Model
from lerobot_rl.agents.lerobot.served import ServedModel
from lerobot_rl.agents.lerobot.source import source_at
from lerobot_rl.agents.settings import LeRobotSettings
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.errors import ConfigError, LinkError
from lerobot_rl.spec.episode import ACTION, TASK


class LeRobotPolicy(nn.Module):
    """In a simulator it acts as LeRobot's own control loop does. On hardware it plans ahead, in a thread.

    The model is loaded, or its server joined, only when it is to act. It is no part of the `state_dict`, so a learner
    needs neither.
    """

    stores_proposals = True  # see `contract.stores_proposals`
    _anchor: torch.Tensor

    def __init__(self, settings: LeRobotSettings, spaces: Spaces) -> None:
        super().__init__()
        self._settings = settings
        self._observed = list(spaces.observations)
        self._model: Model | None = None
        self._ahead = PlanAhead()
        self._history: list[TensorDictBase] = []
        self._was_reset = True
        self.register_buffer("_anchor", torch.zeros(0), persistent=False)  # follows `to`

    def __getstate__(self) -> dict[str, Any]:
        """A copy loads or joins the model for itself, on its own device."""
        return vars(self) | {"_model": None, "_history": [], "_was_reset": True}

    @property
    def held_steps(self) -> int:
        """For which a robot was held, because a chunk was late."""
        return self._ahead.held_steps

    def prepare_to_act(self) -> None:
        """Load the model, or join its server: again, if that was lost."""
        try:
            self._loaded().check()
        except LinkError:
            if self._model is None:
                raise
            self._model = None
            self._ahead = PlanAhead()
            self._loaded()

    def reset(self) -> None:
        self._was_reset = True

    def forward(self, step: TensorDictBase) -> TensorDictBase:
        actions = self.move(step.reshape(-1)).action
        return step.set(ACTION, actions.reshape(*step.shape, -1).to(step[self._observed[0]].device))

    def move(self, steps: TensorDictBase) -> Move:
        """For the next step of N episodes, which all start afresh if one does."""
        model = self._loaded()
        afresh = must_replan(steps)
        is_afresh = self._was_reset or (afresh is not None and bool(afresh.any()))
        self._was_reset = False
        if model.history and steps.get(REAL_TIME, None) is not None:
            return self._move_ahead(model, steps, is_afresh)
        if is_afresh:
            model.reset()
        actions = model.select_action(steps)
        return Move(actions, actions)

    def typical_action(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        """The mean and the deviation of the actions that it was trained on."""
        return self._loaded().typical_action()

    def _move_ahead(self, model: Model, steps: TensorDictBase, is_afresh: bool) -> Move:
        is_first = bool(steps.get(IS_INIT, torch.tensor(is_afresh)).any())
        if is_first:
            self._ahead.start_episode()
        elif is_afresh:
            self._ahead.hand_back()
        earlier = [] if is_afresh else self._history
        self._history = [*earlier, steps.select(*self._observed, TASK, strict=False).clone()][-model.history :]
        plan = functools.partial(model.chunk, self._history, is_first)
        return self._ahead.act(plan, model.check, steps.get(HOLDING_ACTION, None))

    def _loaded(self) -> Model:
        if self._model is not None:
            return self._model
        settings = self._settings
        source = source_at(Path(settings.path))
        model: Model
        if source.path:
            model = LocalModel(source, settings, self._anchor.device)
        else:
            model = ServedModel(source, settings.identity)
        missing = [key[-1] for key in model.inputs if key not in self._observed]
        if missing:
            raise ConfigError(f"The policy in {settings.path} now takes {missing}, which this agent was made without.")
        self._model = model
        return model


class ACTWithFeatures(LeRobotPolicy):
    """As a base it shows what its decoder sees, so it is run over each stored step, and a run keeps its weights."""

    stores_proposals = False
    _model: LocalModel

    def __init__(self, settings: LeRobotSettings, spaces: Spaces, device: torch.device) -> None:
        super().__init__(settings, spaces)
        self._model = LocalModel(source_at(Path(settings.path)), settings, device)
        self.policy = self._model.policy

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def propose(self, steps: TensorDictBase) -> Proposal:
        return self._model.act_proposal(steps)


class LeRobotAgent(PolicyOnly):
    """Its weights are those in `path`, or on the server."""

    policy: LeRobotPolicy

    def __init__(self, spaces: Spaces, device: torch.device, **keywords: Any) -> None:
        settings = LeRobotSettings(**keywords)
        if settings.stores_proposals:
            policy = LeRobotPolicy(settings, spaces)
        else:
            policy = ACTWithFeatures(settings, spaces, device)
        super().__init__(policy.to(device), spaces, device)
