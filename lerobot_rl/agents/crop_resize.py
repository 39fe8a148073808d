"""An agent that learns from small frames, and acts on full-size cameras."""

import torch
from tensordict import TensorDictBase

from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.media.resize import CropResize, Size, resize_frames
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.spec.episode import is_observation

_LARGEST_SIDE = 256  # that is learned from as it is, which leaves room for the 224 of pretrained backbones
_SHORT_SIDE = 96
_FULL_SIZE = "_full_size"
_IS_FRAMED = "_is_framed"


def size_for(spaces: Spaces) -> Size | None:
    """The size that large frames are learned at if nobody names one, in their own proportions. None for small ones."""
    height, width = max((field.shape[1:] for field in spaces.cameras.values()), key=max, default=(0, 0))
    if max(height, width) <= _LARGEST_SIDE:
        return None
    scale = min(_SHORT_SIDE / min(height, width), _LARGEST_SIDE / max(height, width))
    return max(round(height * scale), 1), max(round(width * scale), 1)


def choose_crop_resize(spaces: Spaces, asked: CropResize) -> CropResize:
    """What was asked for, with a size if that leaves the frames large. The choice is told."""
    if asked.resize or not (size := size_for(spaces.framed(asked))):
        return asked
    print(f"The frames are large, so it learns from them at resize=[{size[0]},{size[1]}].", flush=True)
    return CropResize(size, asked.crop)


def resized_view(spaces: Spaces, replay: ExperienceReplay) -> ExperienceReplay:
    """A buffer with raw frames as an agent of these spaces sees them, unless it has them so already."""
    if spaces.crop_resize and not (replay.schema and spaces.cameras.items() <= replay.schema.items()):
        return replay.view(resize=spaces.crop_resize.resize, crop=spaces.crop_resize.crop)
    # Frames that need no resizing are copied too if they are encoded, or will be.
    cameras = replay.schema or spaces.cameras
    encoded = replay.store.encoded_keys
    if replay.frames and not replay.schema:
        encoded = list(cameras)
    if not encoded or replay.crop_resizes:
        return replay
    return replay.view(crop={key: [0, 0, *cameras[key].shape[1:]] for key in encoded if is_observation(key)})


def frame_policy(spaces: Spaces, policy: torch.nn.Module) -> None:
    """Have any policy take full-size frames too. Hooks do that and leave its class and its weights' names alone."""
    if spaces.crop_resize and not hasattr(policy, _IS_FRAMED):
        setattr(policy, _IS_FRAMED, True)
        hooks = _Hooks(spaces)
        policy.register_forward_pre_hook(hooks.before)
        policy.register_forward_hook(hooks.after, always_call=True)


def framed(spaces: Spaces, steps: TensorDictBase) -> TensorDictBase:
    """Steps with small frames in place of any full-size ones, pixel for pixel as the resized frame cache has them."""
    steps = steps.copy()
    for key, box in spaces.crop_resize.boxes(spaces.full_size).items():
        if (frames := steps.get(key, None)) is not None and frames.shape[-3:] == spaces.full_size[key].shape:
            small = resize_frames(frames.numpy(force=True), spaces.crop_resize.resize, box)
            steps[key] = torch.tensor(small, device=frames.device).contiguous()
    return steps


class _Hooks:
    """A policy works on its caller's TensorDict in place, so the full-size frames wait in it and are then put back."""

    def __init__(self, spaces: Spaces) -> None:
        self._spaces = spaces

    def before(self, policy: torch.nn.Module, arguments: tuple[TensorDictBase, ...]) -> None:
        if arguments and isinstance(step := arguments[0], TensorDictBase):
            given = step.select(*self._spaces.full_size, strict=False).copy()
            step.update(framed(self._spaces, given)).set(_FULL_SIZE, given)

    def after(self, policy: torch.nn.Module, arguments: tuple[TensorDictBase, ...], result: object) -> None:
        for step in (*arguments[:1], result):
            if isinstance(step, TensorDictBase) and (given := step.pop(_FULL_SIZE, None)) is not None:
                step.update(given)
