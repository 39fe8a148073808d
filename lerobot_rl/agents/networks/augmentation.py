"""Random changes to what a clone is trained on, so that it cannot tell few demonstrations apart by chance details."""

from typing import NamedTuple

import torch

_GREY = 127.5


class Augmentation(NamedTuple):
    """The inputs are `[N * history, ...]`. The steps of one history are changed alike, so that their motion is kept."""

    recolour: float = 0.0
    state_noise: float = 0.0

    def frames(self, frames: torch.Tensor, history: int) -> torch.Tensor:
        """From 0 to 255, with their channels mixed and offset at random."""
        if not self.recolour:
            return frames
        pixels = frames.unflatten(0, (-1, history)).flatten(3).float()
        drawn = self.recolour * (2 * torch.rand(len(pixels), 1, 3, 4, device=frames.device) - 1)
        mixture = torch.eye(3, device=frames.device) + drawn[..., :3]
        offset = _GREY * (1 + drawn[..., 3:] - mixture.sum(-1, keepdim=True))  # the mixing is about grey
        return (mixture @ pixels).add_(offset).clamp_(0, 255).reshape(frames.shape)

    def vectors(self, normalised: torch.Tensor, history: int) -> torch.Tensor:
        if not self.state_noise:
            return normalised
        noise = torch.randn_like(normalised[::history]).repeat_interleave(history, 0)
        return normalised + self.state_noise * noise


UNCHANGED = Augmentation()
