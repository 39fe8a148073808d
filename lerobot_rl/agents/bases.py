"""Any trained policy as a frozen base: what it sees in a batch of steps, and what it would do next."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import xxhash
from tensordict import TensorDictBase
from torch import nn
from torchrl.envs import ExplorationType, set_exploration_type

from lerobot_rl.agents.base import Agent, Metrics
from lerobot_rl.agents.contract import Move, Proposal, history_of, resets_of, stores_proposals
from lerobot_rl.agents.make import build_agent
from lerobot_rl.agents.registry import builder_of, is_at_hand
from lerobot_rl.agents.settings import CloningSettings
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.agents.tasks import known_tasks
from lerobot_rl.errors import ConfigError
from lerobot_rl.replay.sampling.gather import IS_INIT
from lerobot_rl.spec.episode import ACTION, TASK_INDEX, Key

FEATURES_OUT = "features"  # where a user's policy may leave its own features in the step
_THUMBNAIL = 8  # pixels a side


class Base(nn.Module):
    """A policy that never learns or explores, and keeps nothing from one call to the next.

    Attributes:
        chunk: How many actions the policy plays before it plans again.
        observation_history: How many of the latest observations it is given, if it asks for a stack of them.
        known_tasks: What the steps' `task_index` points into, if it is conditioned on a task.
    """

    def __init__(self, policy: nn.Module, spaces: Spaces, device: torch.device) -> None:
        super().__init__()
        if spaces.choices or len(spaces.action.shape) != 1:
            raise ConfigError(f"A base acts with a vector of floats, not with {spaces.action}.")
        self.policy = policy.to(device).requires_grad_(False)
        self.observation_history = history_of(policy)
        self.known_tasks = known_tasks(policy)
        self._spaces = spaces
        self.register_buffer("_anchor", torch.zeros(0, device=device), persistent=False)  # follows `to`
        self.eval()
        blank = spaces.blank_steps(self.observation_history)
        example = self.propose(blank.set(TASK_INDEX, torch.zeros(1, dtype=torch.int64)))
        self.feature_size, self.chunk = example.features.shape[1], example.actions.shape[1]

    def train(self, mode: bool = True) -> "Base":
        return super().train(False)

    @torch.no_grad()
    def propose(self, steps: TensorDictBase) -> Proposal:
        """For `[N]` steps, on this module's device."""
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            if callable(propose := getattr(self.policy, "propose", None)):
                features, actions = propose(steps)
            else:
                features, actions = self._single_step(steps)
        return Proposal(*(part.to(self._anchor.device, torch.float32) for part in (features, actions)))

    def features(self, steps: TensorDictBase) -> torch.Tensor:
        return self.propose(steps).features

    def digest(self) -> str:
        """Names the weights."""
        digest = xxhash.xxh3_64()
        for value in self.policy.state_dict().values():
            if isinstance(value, torch.Tensor):
                digest.update(value.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def take_weights(self, agent: Agent) -> None:
        self.policy.load_state_dict(agent.policy.state_dict())

    def _single_step(self, steps: TensorDictBase) -> Proposal:
        """Each step is given as the start of an episode, so that a policy with a queue of its own plans afresh."""
        for reset in resets_of(self.policy):
            reset()
        given = steps.select(*self._spaces.observations, TASK_INDEX, strict=False).to(self._anchor.device)
        given[IS_INIT] = torch.ones(len(steps), 1, dtype=torch.bool)
        acted = self.policy(given.copy())
        features = acted.get(FEATURES_OUT, None)
        if features is None:
            features = _coarse_features(given, self._spaces.observations)
        return Proposal(features.flatten(1), acted[ACTION].unsqueeze(1))


class ActingBase(nn.Module):
    """A policy that `stores_proposals`. The features are the observed vectors, and a thumbnail of each frame."""

    observation_history = None
    known_tasks = ()

    def __init__(self, policy: nn.Module, spaces: Spaces) -> None:
        super().__init__()
        self.policy = policy
        self._observations = spaces.observations
        self.feature_size = self.features(spaces.blank_steps()).shape[1]

    def features(self, steps: TensorDictBase) -> torch.Tensor:
        return _coarse_features(steps, self._observations)

    def move(self, steps: TensorDictBase) -> Move:
        return self.policy.move(steps)  # type: ignore[operator]

    def digest(self) -> str:
        """Names what the features are made from. The proposals are part of the record."""
        return xxhash.xxh3_64_hexdigest(repr([(key, str(field)) for key, field in self._observations.items()]).encode())

    def take_weights(self, agent: object) -> None:
        """They stay in the policy's folder, or on its server."""


def _coarse_features(steps: TensorDictBase, keys: Iterable[Key]) -> torch.Tensor:
    """`[N, size]`, for a policy that shows no features of its own."""
    return torch.cat([_coarse(steps[key], len(steps)) for key in keys], 1)


def _coarse(values: torch.Tensor, count: int) -> torch.Tensor:
    """An observation as `[count, size]` floats. Frames become thumbnails, from 0 to 1."""
    if values.dtype == torch.uint8 and values.ndim > 3:
        values = nn.functional.adaptive_avg_pool2d(values.flatten(0, -4) / 255, _THUMBNAIL)
    return values.float().reshape(count, -1)


class PolicyOnly(Agent):
    """An agent around a policy that was trained elsewhere."""

    needs_rewards = False

    def __init__(self, policy: nn.Module, spaces: Spaces, device: str | torch.device = "cpu") -> None:
        super().__init__(spaces, device)
        self.policy = policy

    def update(self, batch: TensorDictBase) -> Metrics:
        raise ConfigError("This policy was trained elsewhere, and only acts here. To improve it, use agent=residual.")


def make_base(given: Agent | nn.Module | Mapping[str, Any], spaces: Spaces, device: torch.device) -> Base | ActingBase:
    """A copy of an agent's policy or of a bare one; or, from an agent's `name` and settings, an untrained one."""
    policy = _policy_of(given, spaces, device)
    return ActingBase(policy.to(device), spaces) if stores_proposals(policy) else Base(policy, spaces, device)


def is_retrainable(given: object) -> bool:
    """Whether a base is one of our imitation agents, whose policy holds all that their training needs."""
    if not (isinstance(given, Mapping) and is_at_hand(str(given.get("name")))):
        return False
    return issubclass(getattr(builder_of(given["name"]), "SETTINGS", object), CloningSettings)


def _policy_of(given: Agent | nn.Module | Mapping[str, Any], spaces: Spaces, device: torch.device) -> nn.Module:
    if isinstance(given, Mapping):
        settings = dict(given)
        if not is_at_hand(name := str(settings.pop("name", None))):
            raise ConfigError(f"The base is the agent '{name}', which is never imported by itself. Import it first.")
        return build_agent(name, spaces, device, settings).policy
    policy = given.policy if isinstance(given, Agent) else given
    if not isinstance(policy, nn.Module):
        raise ConfigError(f"A base is an agent or a policy module, not {given!r:.200}.")
    return copy.deepcopy(policy)
