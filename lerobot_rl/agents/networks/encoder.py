"""From observations to vectors: a trunk that an agent's networks share, and a projection that each has of its own."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import nn
from tqdm.auto import tqdm

from lerobot_rl.agents.networks.augmentation import UNCHANGED, Augmentation
from lerobot_rl.agents.networks.backbone import Backbone, FrozenBackbone, Pretrained
from lerobot_rl.agents.networks.blocks import Normaliser, mlp
from lerobot_rl.agents.networks.convolution import HiddenConv2d, MapReLU
from lerobot_rl.agents.networks.frame_layout import FrameLayout
from lerobot_rl.agents.networks.keypoints import Keypoints
from lerobot_rl.agents.networks.precision import Linear
from lerobot_rl.agents.spaces import FEATURES
from lerobot_rl.errors import ConfigError, SchemaError, StorageError
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.mix import Dataset, members_of
from lerobot_rl.replay.transformed import sampled_statistics, transformed_keys
from lerobot_rl.spec.episode import TASK_INDEX, Field, Key, Schema, key_name
from lerobot_rl.spec.metadata import Task

Features = list[torch.Tensor]
"""One `[N, size]` tensor for each observation, in the order of `Encoder.keys`, and then one for any task."""

_PER_CAMERA = 64  # features after the projection
_BYTE_SCALE = 127.5, 64.0  # the mean and the deviation that uint8 pixels are taken to have, without data


class Encoder(nn.Module):
    """Normalises vectors, and passes each camera through a small CNN of its own or through one shared backbone.

    Stacked, grey and depth frames get a small CNN too, unless they are to be taken as vectors, with `flatten`.

    Each of a `history` of observations goes through alone, and their features are joined, oldest first. With `tasks`,
    the last of the features is `task_index` as a one-hot vector, which is all zeros for an episode without a task.
    """

    def __init__(
        self,
        observations: Schema,
        backbone: Pretrained | None,
        freeze: bool,
        device: torch.device,
        *,
        history: int = 1,
        tasks: Sequence[Task] = (),
        keypoints: int = 0,
        flatten: bool = False,
    ) -> None:
        super().__init__()
        self.history, self.tasks = history, tuple(tasks)
        self.keypoints = 0 if backbone else keypoints
        self.fields = observations
        self.keys = list(observations)
        self.cameras = [key for key, field in observations.items() if len(field.shape) == 3 and field.shape[0] == 3]
        others = {key: FrameLayout.of(field) for key, field in observations.items() if key not in self.cameras}
        self.layouts = {key: layout for key, layout in others.items() if layout and not flatten}
        if backbone and not (self.cameras and all(observations[key].is_image for key in self.cameras)):
            raise ConfigError("A backbone needs cameras, as uint8 images. Leave it out, or observe cameras.")
        self.frozen = FrozenBackbone(backbone, device) if backbone and freeze else None
        self.backbone = Backbone(backbone) if backbone and not freeze else None
        sizes, normalisers, trunks = zip(
            *(self._parts_for(key, field) for key, field in observations.items()), strict=True
        )
        self.sizes = [history * size for size in sizes]
        if tasks:
            self.sizes.append(len(tasks))
        self.normalisers, self.trunks = nn.ModuleList(normalisers), nn.ModuleList(trunks)

    def forward(self, steps: TensorDictBase, *, acting: bool = False, vary: Augmentation = UNCHANGED) -> Features:
        """On this module's device. A frozen backbone runs only if `steps` do not carry its features."""
        features = []
        frozen_features = self._features(steps, self.frozen, acting) if self.frozen else {}
        for key, normaliser, trunk in zip(self.keys, self.normalisers, self.trunks, strict=True):
            inputs = frozen_features[key] if key in frozen_features else self._read(steps, key)
            assert isinstance(normaliser, Normaliser)
            inputs = inputs.to(normaliser.mean.device)
            if self.fields[key].is_image and key not in frozen_features:
                values = normaliser.in_place(vary.frames(inputs, self.history).float())  # a copy, as they were uint8
            else:
                values = normaliser(inputs)
            values = trunk(values if key in self.cameras or key in self.layouts else vary.vectors(values, self.history))
            values = self.backbone(values) if self.backbone and key in self.cameras else values
            features.append(values.reshape(steps.numel(), -1).float())
        if self.tasks:
            features.append(self._task(steps, features[0].device))
        return features

    def fit(self, dataset: Dataset) -> None:
        """Normalise by the statistics of a dataset's batches."""
        dataset = dataset.view(seed=0)
        for member in members_of(dataset):
            self.serve_features(member)
        changed = transformed_keys(dataset)
        for key, normaliser in zip(self.keys, self.normalisers, strict=True):
            assert isinstance(normaliser, Normaliser)
            features = key in self.cameras and self.frozen
            if (features and key in changed) or (key in self.cameras and self.backbone):
                continue
            source = self._features_key(key) if features else key
            statistics = sampled_statistics(dataset, [source])[source]
            mean, std = statistics["mean"], statistics["std"]
            if key in self.layouts:
                mean, std = self.layouts[key].per_channel(mean, std)
            elif key in self.cameras and not (features or self.fields[key].is_image):
                mean, std = FrameLayout(self.fields[key].shape, 1).per_channel(mean, std)
            # Many features hardly vary in a few demonstrations, and would explode on the first new scene.
            normaliser.fit(mean, std + std.mean() if features else std)

    def serve_features(self, replay: ExperienceReplay) -> None:
        """Have a view compute a frozen backbone's features once per frame, and keep them."""
        if not (frozen := self.frozen):
            return
        for camera in self.cameras:
            if camera in transformed_keys(replay):  # what the policy sees is not what is stored
                continue
            with tqdm(desc=f"Encoding {camera[-1]}", unit=" frames", delay=2, leave=False, disable=None) as progress:

                def encode(steps: TensorDictBase, camera: Key = camera, progress: tqdm = progress) -> torch.Tensor:
                    progress.update(len(steps))
                    return frozen.recall(steps[camera])

                replay.derive(
                    self._features_key(camera),
                    encode,
                    producer=f"backbone {frozen.digest}, v1",
                    per_step=True,
                    trust_producer=True,
                )

    def add_features(self, episode: TensorDictBase) -> TensorDictBase:
        episode = episode.copy()
        for camera in self._cameras_in(episode):
            assert self.frozen
            features = self.frozen.recall(torch.cat([episode[camera], episode["next", *camera][-1:]]))
            episode.update(
                {self._features_key(camera): features[:-1], ("next", *self._features_key(camera)): features[1:]}
            )
        return episode

    def take_features(self, episode: TensorDictBase) -> TensorDictBase:
        for camera in self._cameras_in(episode):
            assert self.frozen
            size = self.sizes[self.keys.index(camera)] // self.history
            for side in (episode, episode["next"][-1:]):
                features = side.get(self._features_key(camera), None)
                if features is not None and features.shape[1:] == (size,) and features.half().isfinite().all():
                    self.frozen.keep(side[camera], features.half())
        return episode.exclude(FEATURES, ("next", *FEATURES))

    def get_extra_state(self) -> torch.Tensor:
        return torch.tensor(list(bytes.fromhex(self.frozen.digest if self.frozen else "")), dtype=torch.uint8)

    def set_extra_state(self, state: torch.Tensor) -> None:
        if self.frozen and not torch.equal(state.cpu(), self.get_extra_state()):
            raise StorageError(f"The backbone '{self.frozen.name}' has other weights than this agent was trained on.")

    def _cameras_in(self, episode: TensorDictBase) -> list[Key]:
        """Those whose frames an episode has just as the frozen backbone sees them: not encoded, and not larger."""
        frames = {camera: episode.get(camera, None) for camera in self.cameras if self.frozen}
        return [key for key, each in frames.items() if each is not None and each.shape[1:] == self.fields[key].shape]

    def _features(self, steps: TensorDictBase, frozen: FrozenBackbone, acting: bool) -> dict[Key, torch.Tensor]:
        cached = {camera: steps.get(self._features_key(camera), None) for camera in self.cameras}
        features = {camera: each.reshape(-1, each.shape[-1]) for camera, each in cached.items() if each is not None}
        # Cameras of one size go through together: two frames cost hardly more than one.
        for _, group in itertools.groupby([c for c in self.cameras if c not in features], self.fields.get):
            cameras = list(group)
            frames = torch.cat([self._read(steps, camera) for camera in cameras])
            features.update(
                zip(cameras, (frozen.recall if acting else frozen)(frames).chunk(len(cameras)), strict=True)
            )
        return features

    def _features_key(self, camera: Key) -> Key:
        """The key names the weights, so that no batch can offer one backbone's features to another's agent."""
        assert self.frozen
        return (*FEATURES, f"{camera[-1]}_{self.frozen.digest}")

    def _read(self, steps: TensorDictBase, key: Key) -> torch.Tensor:
        field, values = self.fields[key], steps.get(key, None)
        wanted = field if self.history == 1 else Field((self.history, *field.shape), field.dtype)
        fits = values is not None and values.shape[steps.ndim :] == wanted.shape
        if not fits or (field.is_image and values.dtype != torch.uint8):
            found = "missing" if values is None else f"{values.dtype} {list(values.shape[steps.ndim :])}"
            advice = "" if self.history == 1 else " Its history comes from rollout, and from agent.view(replay)."
            raise SchemaError(
                f"The agent needs '{key_name(key)}' as {wanted}, but it is {found.removeprefix('torch.')}.{advice}"
            )
        return values.reshape(-1, *field.shape)

    def _task(self, steps: TensorDictBase, device: torch.device) -> torch.Tensor:
        if (indices := steps.get(TASK_INDEX, None)) is None:
            raise SchemaError("The agent is conditioned on tasks, but has no 'task_index'. Use agent.view(replay).")
        can_look = indices.is_cpu and not torch.compiler.is_exporting()  # on another device, it would mean waiting
        if can_look and indices.max() >= len(self.tasks):
            raise SchemaError(f"'task_index' is {int(indices.max())}, but the agent has {len(self.tasks)} tasks.")
        return (indices.reshape(-1, 1).to(device) == torch.arange(len(self.tasks), device=device)).float()

    def _parts_for(self, key: Key, field: Field) -> tuple[int, Normaliser, nn.Module]:
        if key in self.layouts:
            layout = self.layouts[key]
            channels = [1 if dim in layout.pixel_dims else size for dim, size in enumerate(field.shape)]
            size, cnn = _cnn(layout.shape)
            scale = _BYTE_SCALE if field.dtype == np.uint8 else ()
            return size, Normaliser(channels, *scale), nn.Sequential(layout, *cnn)
        if key not in self.cameras:
            return math.prod(field.shape), Normaliser(field.shape), nn.Identity()
        if self.frozen:
            size = self.frozen.network.size_for(field.shape)
            return size, Normaliser([size]), nn.Identity()
        if self.backbone:
            return self.backbone.size_for(field.shape), Normaliser([]), nn.Identity()
        normaliser = Normaliser((3, 1, 1), *(_BYTE_SCALE if field.is_image else ()))
        if self.keypoints:
            return 2 * self.keypoints, normaliser, Keypoints(field.shape, self.keypoints)
        size, cnn = _cnn(field.shape)
        return size, normaliser, cnn


class Projection(nn.Module):
    """The features as one `[N, size]` vector, in which no camera drowns the state."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        cameras = [] if encoder.keypoints else encoder.cameras  # keypoints are few already
        projected = [*cameras, *encoder.layouts]
        parts = [(size, key in projected) for size, key in itertools.zip_longest(encoder.sizes, encoder.keys)]
        self.size = sum(_PER_CAMERA if camera else size for size, camera in parts)
        self.parts = nn.ModuleList(
            nn.Sequential(Linear(size, _PER_CAMERA), nn.LayerNorm(_PER_CAMERA), nn.Tanh()) if camera else nn.Identity()
            for size, camera in parts
        )

    def forward(self, features: Features) -> torch.Tensor:
        parts = [part(values) for part, values in zip(self.parts, features, strict=True)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def head(encoder: Encoder, hidden: Sequence[int], outputs: int, *, layer_norm: bool = False) -> nn.Sequential:
    """A network from the features to `[N, outputs]`."""
    projection = Projection(encoder)
    return nn.Sequential(projection, *mlp(projection.size, hidden, outputs, layer_norm=layer_norm))


def _cnn(shape: tuple[int, ...]) -> tuple[int, nn.Sequential]:
    """Strided throughout, which is what makes it affordable on a CPU. Larger frames get more layers."""
    layers: list[nn.Module] = [HiddenConv2d(shape[0], 16, 5, stride=4, padding=2), MapReLU()]
    channels, height, width = 16, math.ceil(shape[1] / 4), math.ceil(shape[2] / 4)
    while max(height, width) > 6:
        layers += [HiddenConv2d(channels, 32, 3, stride=2, padding=1), MapReLU()]
        channels, height, width = 32, math.ceil(height / 2), math.ceil(width / 2)
    return channels * height * width, nn.Sequential(*layers)
