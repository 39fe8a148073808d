"""Two ways to give a `LossAgent`'s modules TorchRL's bare "observation": flattened, or through our encoder."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import nn
from torchrl.envs import EnvBase

from lerobot_rl.agents.contract import history_of, resets_of
from lerobot_rl.agents.crop_resize import framed, resized_view
from lerobot_rl.agents.make import spaces_for
from lerobot_rl.agents.network_agent import encoder_for, shifts_for, tell_next_task
from lerobot_rl.agents.networks.encoder import Projection
from lerobot_rl.agents.settings import Settings
from lerobot_rl.agents.spaces import FEATURES, Spaces
from lerobot_rl.agents.tasks import with_tasks_listed
from lerobot_rl.config.plain import plain
from lerobot_rl.errors import ConfigError, check_known
from lerobot_rl.media.resize import CropResize
from lerobot_rl.replay.mix import Dataset, for_each_member
from lerobot_rl.replay.sampling.flat import OBSERVATION, flat_steps
from lerobot_rl.replay.sampling.options import check_device
from lerobot_rl.spec.episode import as_key, is_observation

_SETTINGS = ("backbone", "stages", "freeze", "shift", "keypoints", "history", "tasks", "flatten")
_DECLARED = ("observation_history", "known_tasks", "stored_outputs")  # see `contract`


class ObservationEncoder(nn.Module):
    """The encoder of our own agents, from steps to one vector each.

    Attributes:
        size: Of that vector.
    """

    def __init__(self, spaces: Spaces, device: torch.device, settings: Settings) -> None:
        super().__init__()
        self.spaces = spaces
        self.perception = encoder_for(spaces, device, settings)
        self.projection = Projection(self.perception).to(device)
        self.size = self.projection.size
        self.sampling = shifts_for(self.perception, settings)
        self.is_told_tasks = settings.tasks is not None

    def forward(self, steps: TensorDictBase, *, acting: bool = False) -> TensorDictBase:
        """A copy of the steps, with the vector as their "observation"."""
        vectors = self.projection(self.perception(framed(self.spaces, steps), acting=acting))
        return steps.exclude(OBSERVATION, FEATURES).set(OBSERVATION, vectors.reshape(*steps.shape, self.size))

    def transitions(self, batch: TensorDictBase) -> TensorDictBase:
        """Both sides of a batch. The next one only enters targets, so it has no gradients."""
        tell_next_task(self.perception, batch)
        with torch.no_grad():
            next_steps = self(batch["next"])
        return self(batch).set("next", next_steps)


def make_encoder(
    env: EnvBase | Spaces | None = None,
    dataset: Dataset | None = None,
    *,
    device: str | torch.device = "cpu",
    resize: int | Sequence[int] | None = None,
    crop: Sequence[int] | Mapping[str, Any] | None = None,
    **settings: Any,
) -> ObservationEncoder:
    """The encoder that our own agents have, for `LossAgent(..., encoder=)`.

    It makes one vector of `encoder.size` from the state and the cameras. Give the optimiser its `parameters()` too.

    Args:
        env: From `make_env`. Give this, the dataset, or both.
        dataset: Its statistics normalise the inputs.
        device: Where the encoder is to be.
        resize: The `[height, width]` at which it sees frames.
        crop: The `[top, left, height, width]` of the frames that it sees, or one for each camera.
        **settings: Those of our agents: backbone, stages, freeze, shift, keypoints, history, tasks and flatten.

    Example:
        ```python
        demos = lr.load_dataset("so101_lift")
        encoder = lr.make_encoder(dataset=demos)
        print(encoder(demos.sample(8))["observation"].shape)  # [8, encoder.size]
        ```
    """
    check_known(settings, _SETTINGS, "An encoder has no setting")
    if not isinstance(env, EnvBase | Spaces | None) or not isinstance(dataset, Dataset | None):
        raise ConfigError("make_encoder takes an env from make_env, and then a dataset from load_dataset.")
    spaces = spaces_for(env, dataset, CropResize.of(plain(resize), plain(crop)))
    listed = with_tasks_listed({"tasks": None} | plain(settings), dataset)
    encoder = ObservationEncoder(spaces, check_device(device), Settings(**listed))
    if dataset is not None:
        encoder.perception.fit(for_each_member(dataset, lambda member: resized_view(spaces, member)))
    return encoder


class AdaptedPolicy(TensorDictModuleBase):
    """Runs a policy on `inputs` of a step, and adds only its outputs to the step itself."""

    def __init__(self, policy: nn.Module) -> None:
        super().__init__()
        self.module = policy
        self.in_keys: list[Any] = [OBSERVATION]
        self.out_keys = [key for key in getattr(policy, "out_keys", ["action"]) if not is_observation(as_key(key))]
        for name in _DECLARED:
            if hasattr(policy, name):
                setattr(self, name, getattr(policy, name))

    def forward(self, step: TensorDictBase) -> TensorDictBase:
        outputs = self.module(self.inputs(step).copy())
        return step.update(outputs.select(*self.out_keys, strict=False))

    def inputs(self, steps: TensorDictBase) -> TensorDictBase:
        raise NotImplementedError

    def reset(self) -> None:
        for reset in resets_of(self.module):
            reset()


class FlatPolicy(AdaptedPolicy):
    """Sees a step as `view(flat=True, exclude=exclude)` serves it."""

    def __init__(self, policy: nn.Module, exclude: Collection[Any]) -> None:
        super().__init__(policy)
        self._excluded = list(exclude)

    def inputs(self, steps: TensorDictBase) -> TensorDictBase:
        if not isinstance(steps.get(OBSERVATION, None), TensorDictBase):
            return steps
        steps = steps.exclude(*self._excluded)
        leading = steps.ndim + bool(history_of(self))
        leaves = steps.select(OBSERVATION).items(True, True)
        return flat_steps(steps, {as_key(key): values.ndim - leading for key, values in leaves})


class EncodingPolicy(AdaptedPolicy):
    """Has the encoder's weights and normalisation in its state, so that a remote actor gets them."""

    def __init__(self, policy: nn.Module, encoder: ObservationEncoder) -> None:
        super().__init__(policy)
        self.encoder = encoder
        perception = encoder.perception
        self.in_keys = list(perception.keys)
        self.observation_history = perception.history if perception.history > 1 else None
        if encoder.is_told_tasks:
            self.known_tasks = perception.tasks

    def inputs(self, steps: TensorDictBase) -> TensorDictBase:
        return self.encoder(steps, acting=True)
