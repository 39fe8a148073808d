"""A policy as a module from plain tensors to a chunk, with nothing in it that `torch.export` cannot follow."""

import copy
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn

from lerobot_rl.agents.base import Agent
from lerobot_rl.agents.chunks import OverlappingPolicy, QueuedPolicy
from lerobot_rl.agents.classifier import Classifier
from lerobot_rl.agents.contract import history_of
from lerobot_rl.agents.lerobot.agent import LeRobotPolicy
from lerobot_rl.agents.make import name_of
from lerobot_rl.agents.networks.backbone import FrozenBackbone
from lerobot_rl.agents.policy import NetworkPolicy
from lerobot_rl.agents.residual.policy import ResidualPolicy
from lerobot_rl.agents.residual.stored import StoredResidualPolicy
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.agents.tasks import known_tasks
from lerobot_rl.errors import ConfigError
from lerobot_rl.media.resize import resize_tensor
from lerobot_rl.spec.episode import TASK_INDEX, Key

TASK, STEP = "task_index", "step"  # the inputs that are not observations


def input_name(key: Key) -> str:
    """As in "state" or "front"."""
    return "_".join(key[1:]) or key[0]


class Standalone(nn.Module):
    """From one step's observations, as the env gives them, to `[chunk, ...]` actions, as it takes them.

    Attributes:
        play: How many of those the policy plays before it plans again.
    """

    def __init__(self, policy: Any, network_policy: NetworkPolicy, spaces: Spaces) -> None:
        super().__init__()
        self.policy = policy
        self.play = 1
        self._spaces = spaces
        encoder = network_policy.module.perception
        if encoder.frozen:
            encoder.frozen = _Backbone(encoder.frozen)
        if isinstance(policy, QueuedPolicy):
            self.play = policy.module.play
            policy.module.play = policy.module.chunk

    def example_inputs(self) -> dict[str, torch.Tensor]:
        blank = self._spaces.unframed.blank_steps(history_of(self.policy))
        inputs = {input_name(key): blank[key][0] for key in self._spaces.observations}
        if len(inputs) < len(self._spaces.observations) or inputs.keys() & {TASK, STEP}:
            raise ConfigError(f"The observations need distinct names, other than '{TASK}' and '{STEP}'.")
        if len(known_tasks(self.policy)) > 1:
            inputs[TASK] = torch.tensor(0)
        return inputs

    def forward(self, **inputs: torch.Tensor) -> torch.Tensor:
        steps = self._steps_of(inputs)
        if isinstance(self.policy, QueuedPolicy):
            return self.policy.propose(steps).actions[0]
        return self.policy.act(steps, explore=False)

    def _steps_of(self, inputs: dict[str, torch.Tensor]) -> TensorDictBase:
        spaces = self._spaces
        steps = TensorDict({}, [1])
        boxes = spaces.crop_resize.boxes(spaces.full_size)
        for key, field in spaces.observations.items():
            values = inputs[input_name(key)]
            if field.is_image:  # floats from 0 to 1 would otherwise be taken for a nearly black frame
                torch.ops.aten._assert_tensor_metadata(values, dtype=torch.uint8)
            if key in boxes:
                values = resize_tensor(values, spaces.crop_resize.resize, boxes[key])
            steps[key] = values[None]
        tasks = known_tasks(self.policy)
        if tasks:
            index = inputs[TASK].reshape(1) if TASK in inputs else torch.zeros(1, dtype=torch.int64)
            steps[TASK_INDEX] = torch.arange(len(tasks)).index_select(0, index)  # which refuses any other number
        return steps


class StandaloneResidual(Standalone):
    """A correction is chosen in mid-chunk from what is then seen, so this is called at every step, for one action.

    It keeps the base's chunk and the correction between calls. The input `step` says when each is renewed.
    """

    chunk: torch.Tensor
    correction: torch.Tensor

    def __init__(self, policy: ResidualPolicy, network_policy: NetworkPolicy, spaces: Spaces) -> None:
        super().__init__(policy, network_policy, spaces)
        self._hold = int(policy.corrector.hold)
        self.register_buffer("chunk", torch.zeros(policy.base.chunk, policy.corrector.size))
        self.register_buffer("correction", torch.zeros(1, policy.corrector.size))

    def example_inputs(self) -> dict[str, torch.Tensor]:
        return super().example_inputs() | {STEP: torch.tensor(0)}

    def forward(self, **inputs: torch.Tensor) -> torch.Tensor:
        corrector = self.policy.corrector
        features, chunks = self.policy.base.propose(self._steps_of(inputs))
        place = inputs[STEP] % len(self.chunk)
        self.chunk.copy_(torch.where(place == 0, chunks[0], self.chunk))
        proposed = self.chunk.index_select(0, place.reshape(1))
        correction = corrector(torch.cat([features, proposed], 1))
        self.correction.copy_(torch.where(inputs[STEP] % self._hold == 0, correction, self.correction))
        return corrector.corrected(proposed, self.correction)


class _Backbone(nn.Module):
    """A frozen backbone whose weights go into the file, and which remembers no frames."""

    def __init__(self, frozen: FrozenBackbone) -> None:
        super().__init__()
        self.network = frozen.network
        self.digest = frozen.digest

    def recall(self, frames: torch.Tensor) -> torch.Tensor:
        return self.network(frames).half()


def standalone(agent: Agent) -> Standalone:
    """A copy on the CPU, which acts as the policy does when it is scored."""
    _check_exportable(agent)
    policy: Any = copy.deepcopy(agent.policy).cpu().eval().requires_grad_(False)
    if isinstance(policy, ResidualPolicy):
        base: Any = policy.base.policy
        return StandaloneResidual(policy, base, agent.spaces)
    return Standalone(policy, policy, agent.spaces)


def _check_exportable(agent: Agent) -> None:
    policy: object = agent.policy
    what = f"The agent '{name_of(agent)}'"
    if isinstance(agent, Classifier):
        raise ConfigError("A reward classifier does not act, so it has no policy to export.")
    if isinstance(policy, StoredResidualPolicy) or type(policy) is ResidualPolicy:
        policy = policy.base.policy
        what = "This residual's base"
    if isinstance(policy, LeRobotPolicy):
        raise ConfigError(f"{what} is a LeRobot policy, which only LeRobot's code can run. It cannot be exported.")
    if not isinstance(policy, NetworkPolicy):
        raise ConfigError(f"{what} has a policy of your own, and only ours can be exported. Try torch.export on it.")
    if type(policy) not in (NetworkPolicy, QueuedPolicy, OverlappingPolicy):
        raise ConfigError(
            f"{what} searches at random, starting from its last plan, so it is no function of an observation and "
            "cannot be exported. Record episodes with it, and export a 'bc' or a 'flow' that imitates them."
        )
