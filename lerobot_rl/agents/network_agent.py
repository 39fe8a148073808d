"""What our own agents share: the encoder, the order of an update, and optimisers."""

import abc
from typing import Any, ClassVar, Unpack

import torch
from tensordict import TensorDictBase
from torch import nn

from lerobot_rl.agents.base import Agent, Metrics
from lerobot_rl.agents.crop_resize import resized_view
from lerobot_rl.agents.networks.adam import Adam
from lerobot_rl.agents.networks.backbone import Pretrained
from lerobot_rl.agents.networks.encoder import Encoder
from lerobot_rl.agents.networks.precision import has_fast_bfloat16, reduced_precision
from lerobot_rl.agents.policy import NetworkPolicy
from lerobot_rl.agents.settings import DEFAULT_BACKBONE, CloningSettings, Settings
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.mix import Dataset
from lerobot_rl.replay.sampling.options import SampleOptions
from lerobot_rl.replay.sampling.transforms import RandomShift
from lerobot_rl.replay.transformed import sampled_statistics
from lerobot_rl.spec.episode import ACTION, TASK_INDEX, Key


class NetworkAgent(Agent):
    """An agent whose networks share one `Encoder`, and so take any cameras and backbones."""

    SETTINGS: ClassVar[type[Settings]]
    _LOSSES: ClassVar[tuple[str, ...]]  # the methods that `compile` wraps

    policy: NetworkPolicy

    def __init__(self, spaces: Spaces, device: torch.device, settings: Settings) -> None:
        super().__init__(spaces, device)
        self._encoder = encoder_for(spaces, device, settings)
        _keep_freed_memory()
        self._updates = 0
        self._bfloat16 = settings.bfloat16 and has_fast_bfloat16(self.device)
        self._parts: dict[str, nn.Module | torch.optim.Optimizer] = {}  # what is saved beside the policy
        self.sampling |= shifts_for(self._encoder, settings)

    def update(self, batch: TensorDictBase) -> Metrics:
        """One gradient step. The metrics stay on the device. A prioritized batch is given its `td_error`."""
        tell_next_task(self._encoder, batch)
        with reduced_precision(self._bfloat16):
            metrics = self._update(batch)
        self._updates += 1
        return {name: value.detach() for name, value in metrics.items()}

    def view(self, replay: ExperienceReplay, **options: Unpack[SampleOptions]) -> ExperienceReplay:
        """A view of a buffer whose batches suit this agent, and carry the features of its frozen backbone."""
        return encoder_view(self, self._encoder, replay, options)

    def normalise_by(self, dataset: Dataset) -> None:
        self._encoder.fit(dataset)
        if not self.spaces.choices:
            self._fit_actions(sampled_statistics(dataset, [ACTION])[ACTION])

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


def _keep_freed_memory() -> None:
    """Spare each update the page faults of memory that the one before it gave back to the system.

    glibc keeps twice the largest block that was ever freed, up to 32 MiB (M_MMAP_THRESHOLD in `man mallopt`). This
    block is never touched, so it costs nothing elsewhere.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8)


def encoder_for(spaces: Spaces, device: torch.device, settings: Settings) -> Encoder:
    name = DEFAULT_BACKBONE if settings.backbone is True else settings.backbone
    return Encoder(
        spaces.observations,
        Pretrained(name, settings.stages) if name else None,
        settings.freeze,
        device,
        history=settings.history,
        tasks=settings.tasks or (),
        keypoints=settings.keypoints,
        flatten=settings.flatten,
    ).to(device)


class _ShiftOfObservations(RandomShift):
    """For an agent that never looks at the next frames."""

    def _sides(self, key: Key) -> list[Key]:
        return [key]


def shifts_for(encoder: Encoder, settings: Settings) -> SampleOptions:
    if settings.shift and not encoder.frozen and any(field.is_image for field in encoder.fields.values()):
        kind = _ShiftOfObservations if isinstance(settings, CloningSettings) else RandomShift
        return SampleOptions(transform=kind(settings.shift))
    return SampleOptions()


def encoder_view(agent: Agent, encoder: Encoder, replay: ExperienceReplay, options: SampleOptions) -> ExperienceReplay:
    """The `view` of an agent whose observations go through this encoder."""
    sampling = agent.sampling.copy()
    shift = sampling.pop("transform") if isinstance(sampling.get("transform"), RandomShift) else None
    options = agent._policy_needs(replay) | sampling | options
    if replay.sampling.get("flat"):
        options["flat"] = False
    if encoder.frozen:
        options = agent._with_features_for(encoder.cameras, replay, options)
    view = resized_view(agent.spaces, agent.steps_to_learn(replay)).view(**options)
    if isinstance(shift, RandomShift):  # after the buffer's own transforms, and with draws of its own
        view.append_transform(type(shift)(shift.pixels))
    encoder.serve_features(view)
    return view


def tell_next_task(encoder: Encoder, batch: TensorDictBase) -> None:
    """The encoder sees either side of a batch alone."""
    task = batch.get(TASK_INDEX, None) if encoder.tasks else None
    if task is not None:
        batch.set(("next", *TASK_INDEX), task)


def adam(lr: float, *parts: nn.Module) -> Adam:
    return Adam(parts, lr)


def descend(optimiser: torch.optim.Optimizer, loss: torch.Tensor, max_norm: float | None = None) -> None:
    """One step. Only the optimiser's own weights get gradients, which spares the critics' in an actor's loss."""
    weights = optimiser.param_groups[0]["params"]
    for weight, gradient in zip(weights, torch.autograd.grad(loss, weights, allow_unused=True), strict=True):
        # Fused Adam reads memory in order, so a gradient must be laid out as its weight is.
        weight.grad = None if gradient is None else gradient.contiguous()
    if max_norm:
        nn.utils.clip_grad_norm_(weights, max_norm)
    if isinstance(optimiser, Adam):
        optimiser.step_directly()
    else:
        optimiser.step()
