"""Pretrained vision models, and the features of a frozen one."""

import collections
import contextlib
import copy
import inspect
import math
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
import xxhash
from torch import nn

from lerobot_rl.errors import ConfigError, import_extra

_GRID = 4  # cells a side, at most; control needs to know where things are, so the map is not pooled to one
_FRAMES_AT_ONCE = 64
_REMEMBERED_FRAMES = 4096


class Pretrained(NamedTuple):
    name: str  # on the Hub, or a folder
    stages: int | None = None  # how many of a convolutional model's to keep


class Backbone(nn.Module):
    """A `transformers` vision model, from `[N, 3, H, W]` frames in 0–255 to its last feature map, flattened.

    Frames keep their size and get ImageNet's normalisation. The feature map is pooled to at most 4 × 4.
    """

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, pretrained: Pretrained) -> None:
        super().__init__()
        name, stages = pretrained
        transformers = import_extra("transformers", "vision")
        try:
            with _quiet(transformers):
                self.model = transformers.AutoModel.from_pretrained(
                    Path(name).expanduser() if name.startswith("~") else name,
                    use_safetensors=True,
                    trust_remote_code=False,
                    dtype=torch.float32,
                )
        except (OSError, ValueError, ImportError) as error:
            raise ConfigError(f"Cannot load the backbone '{name}': {' '.join(str(error).split()):.400}") from error
        if self.model.main_input_name != "pixel_values":
            raise ConfigError(f"The backbone '{name}' is not a vision model.")
        if stages is not None:
            available = getattr(getattr(self.model, "encoder", None), "stages", [])
            if stages > len(available):
                raise ConfigError(f"stages is {stages}, but the backbone '{name}' has {len(available)}.")
            del available[stages:]
        resizes = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if resizes else {}
        # ImageNet's colour statistics, with which nearly every backbone is trained.
        self.register_buffer("mean", 255 * torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1), persistent=False)
        self.register_buffer("std", 255 * torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1), persistent=False)

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        self.model.eval()  # a replay batch must not move the batch norm's statistics, even in fine-tuning
        pixels = (frames.to(self.mean.device).float() - self.mean) / self.std
        cells = self.model(pixel_values=pixels, **self._options).last_hidden_state
        if cells.ndim == 3:  # a transformer's patches follow its class and register tokens
            patch = self.model.config.patch_size
            grid = [side // patch for side in frames.shape[-2:]]
            cells = cells[:, -math.prod(grid) :].unflatten(1, grid).movedim(-1, 1)
        return nn.functional.adaptive_avg_pool2d(
            cells, (min(cells.shape[2], _GRID), min(cells.shape[3], _GRID))
        ).flatten(1)

    def size_for(self, shape: tuple[int, ...]) -> int:
        try:
            with torch.no_grad():
                return self(torch.zeros(1, *shape)).shape[1]
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise ConfigError(f"The backbone gives no feature map for {list(shape)} frames: {error}") from error


class FrozenBackbone:
    """Computes float16 features. It is not a module, so no checkpoint or optimiser holds it; `digest` identifies it."""

    def __init__(self, pretrained: Pretrained, device: torch.device) -> None:
        self.name = pretrained.name
        self.network = Backbone(pretrained).requires_grad_(False)
        # Without the tensors' names, which differ between versions of transformers.
        weights = [value for value in self.network.state_dict().values() if value.is_floating_point()]
        self.digest = xxhash.xxh3_64_hexdigest(b"".join(sorted(map(_digest, weights))))
        self.network.to(device)
        self._remembered: collections.OrderedDict[bytes, torch.Tensor] = collections.OrderedDict()

    def __getstate__(self) -> dict[str, Any]:
        """A copy is for another process, which may have no GPU, and has seen other frames."""
        return vars(self) | {"network": copy.deepcopy(self.network).cpu(), "_remembered": collections.OrderedDict()}

    @torch.no_grad()
    def __call__(self, frames: torch.Tensor) -> torch.Tensor:
        return torch.cat([self.network(part) for part in frames.split(_FRAMES_AT_ONCE)]).half()

    def recall(self, frames: torch.Tensor) -> torch.Tensor:
        """Features on the CPU, computed only for frames that it has not seen lately.

        So the policy, a reward classifier and the buffer share one pass over each frame.
        """
        digests = list(map(_digest, frames))
        known = {digest: self._remembered[digest] for digest in digests if digest in self._remembered}
        if missing := [number for number, digest in enumerate(digests) if digest not in known]:
            computed = self(frames[missing]).cpu()
            known.update(zip((digests[number] for number in missing), computed, strict=True))
            self.keep(frames[missing], computed)
        return torch.stack([known[digest] for digest in digests])

    def keep(self, frames: torch.Tensor, features: torch.Tensor) -> None:
        self._remembered.update(zip(map(_digest, frames), features.clone(), strict=True))
        while len(self._remembered) > _REMEMBERED_FRAMES:
            self._remembered.popitem(last=False)


def _digest(values: torch.Tensor) -> bytes:
    return xxhash.xxh3_128_digest(values.contiguous().numpy(force=True).data)


@contextlib.contextmanager
def _quiet(transformers: ModuleType) -> Iterator[None]:
    """Loading would draw a progress bar and report the classifier head, which is dropped on purpose."""
    logging = transformers.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
