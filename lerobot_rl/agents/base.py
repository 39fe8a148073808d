"""What all agents have in common, which is all that the learner loop knows of them."""

import abc
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Unpack

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.envs import ExplorationType, exploration_type

from lerobot_rl.agents.backbone import DEFAULT_BACKBONE, Pretrained
from lerobot_rl.agents.perception import Perception
from lerobot_rl.agents.spaces import Spaces, transformed_keys
from lerobot_rl.episode import ACTION
from lerobot_rl.errors import ConfigError, check_count, check_flag, check_number
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.sampling.options import SampleOptions
from lerobot_rl.replay.sampling.transforms import RandomShift

Metrics = dict[str, torch.Tensor]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """docs/agents.md describes each setting."""

    hidden: Sequence[int] = (256, 256)
    lr: float = 3e-4
    backbone: str | bool | None = None
    stages: int | None = None
    freeze: bool = True
    shift: int = 4

    def __post_init__(self) -> None:
        if not isinstance(self.hidden, Sequence):
            raise ConfigError(f"hidden must be a list of layer sizes, not {self.hidden!r}.")
        for size in self.hidden:
            check_count("hidden", size)
        check_number("lr", self.lr, above=0)
        check_count("shift", self.shift, least=0)
        if self.stages is not None:
            check_count("stages", self.stages)
        if not isinstance(self.backbone, str | bool | None):
            raise ConfigError(f"backbone must be a Hub name, a folder, or true for {DEFAULT_BACKBONE}.")
        for field in dataclasses.fields(self):
            if field.type is bool:
                check_flag(field.name, getattr(self, field.name))


class Policy(TensorDictModule):
    """Its `state_dict` is enough to act: it includes the normalisation and the action bounds.

    It explores unless TorchRL's exploration type says otherwise or, where none is set, it is in `eval` mode.
    Subclasses define `act`. The network has a `perception`, and `actions` that convert to and from the env's.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__(network, in_keys=network.perception.keys, out_keys=["action"])  # type: ignore[union-attr]

    @torch.no_grad()
    def forward(self, step: TensorDictBase) -> TensorDictBase:
        kind = exploration_type()
        actions = self.act(step.reshape(-1), self.training if kind is None else kind is ExplorationType.RANDOM)
        return step.set("action", actions.reshape(step.shape + actions.shape[1:]).to(step[self.in_keys[0]].device))

    def add_features(self, episode: TensorDictBase) -> TensorDictBase:
        """An episode that it has just played, with its frozen backbone's features, to send to another process."""
        return self.module.perception.add_features(episode)

    def take_features(self, episode: TensorDictBase) -> TensorDictBase:
        """The episode without them. They are remembered, so that a buffer need not compute them again."""
        return self.module.perception.take_features(episode)

    def act(self, steps: TensorDictBase, explore: bool) -> torch.Tensor:
        """The env's action for each of `[N]` steps."""
        return self.module.actions.inverse(self.module.act(self.module.perception(steps, acting=True), explore))


class Agent(abc.ABC):
    """A policy, and the way to improve it from batches."""

    SETTINGS: ClassVar[type[Settings]]
    needs_rewards: ClassVar[bool] = True
    _LOSSES: ClassVar[tuple[str, ...]]  # the methods that `compile` wraps

    policy: Policy

    def __init__(self, spaces: Spaces, device: torch.device, settings: Settings) -> None:
        self.spaces = spaces
        self.device = device
        name = DEFAULT_BACKBONE if settings.backbone is True else settings.backbone
        backbone = Pretrained(name, settings.stages) if name else None
        self._perception = Perception(spaces.observations, backbone, settings.freeze, device).to(device)
        self._updates = 0
        self._parts: dict[str, nn.Module | torch.optim.Optimizer] = {}  # what is saved beside the policy
        self.sampling = SampleOptions()
        """The options with which batches should be sampled."""
        if settings.shift and not self._perception.frozen and any(f.is_image for f in spaces.observations.values()):
            self.sampling["transform"] = RandomShift(settings.shift)

    def update(self, batch: TensorDictBase) -> Metrics:
        """One gradient step. The metrics stay on the device. A prioritized batch is given its `td_error`."""
        metrics = self._update(batch)
        self._updates += 1
        return {name: value.detach() for name, value in metrics.items()}

    def view(self, replay: ExperienceReplay, **options: Unpack[SampleOptions]) -> ExperienceReplay:
        """A view of a buffer whose batches suit this agent, and carry the features of its frozen backbone."""
        sampling = self.sampling.copy()
        shift = sampling.pop("transform", None)
        view = replay.view(**(sampling | options))
        if isinstance(shift, RandomShift):  # after the buffer's own transforms, and with draws of its own
            view.append_transform(RandomShift(shift.pixels))
        self._perception.serve_features(view)
        return view

    def normalise_by(self, dataset: ExperienceReplay) -> None:
        self._perception.fit(dataset)
        if ACTION not in transformed_keys(dataset) and not self.spaces.choices:
            self._fit_actions(dataset.statistics([ACTION])[ACTION])

    def compile(self) -> None:
        for name in self._LOSSES:
            setattr(self, name, torch.compile(getattr(self, name)))

    def state_dict(self) -> dict[str, Any]:
        parts = {"policy": self.policy, **self._parts}
        return {name: part.state_dict() for name, part in parts.items()} | {"updates": self._updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in {"policy": self.policy, **self._parts}.items():
            part.load_state_dict(state[name])
        self._updates = state["updates"]

    @abc.abstractmethod
    def _update(self, batch: TensorDictBase) -> Metrics: ...

    def _fit_actions(self, statistics: TensorDictBase) -> None:
        self.policy.module.actions.fit(statistics)


def adam(lr: float, *parts: nn.Module) -> torch.optim.Adam:
    parameters: Iterable[nn.Parameter] = (parameter for part in parts for parameter in part.parameters())
    return torch.optim.Adam(parameters, lr, fused=True)


def descend(optimiser: torch.optim.Optimizer, loss: torch.Tensor, max_norm: float | None = None) -> None:
    """One step. Only the optimiser's own weights get gradients, which spares the critics' in an actor's loss."""
    weights = optimiser.param_groups[0]["params"]
    for weight, gradient in zip(weights, torch.autograd.grad(loss, weights, allow_unused=True), strict=True):
        # Fused Adam reads memory in order, so a gradient must be laid out as its weight is.
        weight.grad = None if gradient is None else gradient.contiguous()
    if max_norm:
        nn.utils.clip_grad_norm_(weights, max_norm)
    optimiser.step()
