"""Save a picture of each camera's frame, with its crop outlined, beside what a policy would see. No arm is needed.

lerobot-rl preview robot=desk
lerobot-rl preview env.cameras.front=/dev/video0 env.crop.front=[0,80,480,480]

Of the arm's options it uses the cameras, capture, crop and image_size, and the port only for the emulator's cameras.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from lerobot_rl import durable
from lerobot_rl.cli.config.compose import compose
from lerobot_rl.errors import ConfigError
from lerobot_rl.robots.cameras import CameraGroup
from lerobot_rl.robots.make import ports_of
from lerobot_rl.robots.options import Robot
from lerobot_rl.runs.choices import EnvChoice


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    robot: Robot = None
    env: EnvChoice = EnvChoice("robot")
    path: str = "preview.png"


def run(arguments: Sequence[str]) -> None:
    options = compose(Options, arguments)
    env, path = options.env.settings, Path(options.path).expanduser()
    if "crop" not in env:
        raise ConfigError("preview shows the cameras of env=robot.")
    options.env.check_cameras_named()
    cameras = CameraGroup(env["cameras"], env["image_size"], env["crop"], env["max_frame_age"], env["capture"])
    if not cameras.sources:
        raise ConfigError("Name a camera, as in env.cameras.front=/dev/video0.")
    try:
        cameras.start(ports_of(env))
        picture = cameras.preview()
        for name, camera in cameras.running.items():
            width, height = camera.read_whole().size
            print(f"{name}: {height} high and {width} wide, cropped to {cameras.crops.get(name, 'the whole frame')}")
    finally:
        cameras.stop()
    with durable.atomic_path(path) as draft:
        picture.save(draft, "PNG")
    print(f"Saved {path}")
