"""Check this installation: rendering, video, extras, devices and serial ports. No port is opened, and nothing moves.

lerobot-rl doctor
"""

import dataclasses
import importlib.metadata
import os
import platform
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from packaging.requirements import Requirement

from lerobot_rl.cli.config.compose import compose
from lerobot_rl.errors import ConfigError, LeRobotRLError

OK, ABSENT, BROKEN = "ok", "-", "BROKEN"
Findings = Iterator[tuple[str, str]]

_NOT_FOR_USERS = ("bench", "dev")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """There are none."""


def run(arguments: Sequence[str]) -> None:
    compose(Options, arguments)
    checks: dict[str, Callable[[], Findings]] = {
        "Packages": _packages,
        "Rendering": _rendering,
        "Video": _video,
        "Extras": _extras,
        "Devices": _devices,
        "Serial ports": _serial_ports,
    }
    broken = []
    for title, check in checks.items():
        print(title, flush=True)
        try:
            findings = list(check())
        except Exception as error:  # whatever is wrong with one part, the others are still checked
            findings = [(BROKEN, str(error) if isinstance(error, LeRobotRLError) else repr(error))]
        for state, finding in findings:
            print(f"  {state:<7}{finding}")
        if any(state == BROKEN for state, _ in findings):
            broken.append(title)
    if broken:
        raise ConfigError(f"Something is broken under {' and '.join(broken)}.")


def _packages() -> Findings:
    names = ("lerobot_rl", "torch", "torchrl", "tensordict", "mujoco")
    yield OK, ", ".join([f"Python {platform.python_version()}", *(f"{name} {_version(name)}" for name in names)])
    yield from ((BROKEN, fault) for fault in _faults(_requirements("")))


def _rendering() -> Findings:
    from lerobot_rl.envs.make import make_env

    env = make_env("so101_lift", info=False)
    env.reset()
    frame = env.render()
    env.close()
    backend = os.environ.get("MUJOCO_GL", "MuJoCo's default backend")
    yield (OK, f"drew a frame with {backend}") if frame.std() else (BROKEN, f"{backend} draws blank frames")


def _video() -> Findings:
    import imageio.v3 as imageio
    import numpy as np

    from lerobot_rl.media.video import VideoWriter

    shades = [0, 128, 255]
    with tempfile.TemporaryDirectory() as folder:
        with VideoWriter(Path(folder, "check.mp4"), 10) as video:
            for shade in shades:
                video.write(np.full((16, 16, 3), shade, np.uint8))
        decoded = [frame.mean() for frame in imageio.imiter(video.path, plugin="FFMPEG")]
    sound = len(decoded) == len(shades) and np.allclose(decoded, shades, atol=8)
    yield (OK, "wrote an MP4 and read it back") if sound else (BROKEN, "an MP4 was read back with other frames")


def _extras() -> Findings:
    for extra in importlib.metadata.metadata("lerobot_rl").get_all("Provides-Extra", []):
        if extra in _NOT_FOR_USERS:
            continue
        needed = [requirement for requirement in _requirements(extra) if requirement.marker]
        if missing := [requirement.name for requirement in needed if not _version(requirement.name)]:
            yield ABSENT, f"{extra}: needs {', '.join(missing)}"
        elif faults := _faults(needed):
            yield BROKEN, f"{extra}: {'; '.join(faults)}"
        else:
            yield OK, f"{extra}: {', '.join(f'{each.name} {_version(each.name)}' for each in needed)}"


def _devices() -> Findings:
    import torch

    yield OK, f"{os.cpu_count()} CPU cores"
    gpus = [f"cuda:{number}: {torch.cuda.get_device_name(number)}" for number in range(torch.cuda.device_count())]
    yield from [(OK, gpu) for gpu in gpus] or [(ABSENT, "no CUDA device")]
    cameras = [_access(str(path), "camera", "video", os.R_OK) for path in sorted(Path("/dev").glob("video*"))]
    yield from cameras or [(ABSENT, "no camera at /dev/video*")]
    yield from _gamepads(Path("/sys/class/input"))


def _gamepads(inputs: Path) -> Findings:
    """A js file shows which inputs are pads, and anyone may read it. But SDL reads the event file beside it."""
    events = sorted(inputs.glob("js*/device/event*"))
    found = [_access(f"/dev/input/{event.name}", "gamepad", "input", os.R_OK) for event in events]
    yield from found or [(ABSENT, "no gamepad in /dev/input")]


def _serial_ports() -> Findings:
    from lerobot_rl.robots.servos.ports import usb_ports

    found = [_access(path, description, "dialout", os.R_OK | os.W_OK) for path, description in usb_ports().items()]
    yield from found or [(ABSENT, "no USB serial port; `lerobot-rl emulate` stands in for an arm")]


def _access(path: str, description: str, group: str, mode: int) -> tuple[str, str]:
    if os.access(path, mode):
        return OK, f"{path}: {description}"
    return BROKEN, f"{path}: permission denied. Run `sudo usermod -aG {group} $USER`, and log in again."


def _requirements(extra: str) -> list[Requirement]:
    listed = map(Requirement, importlib.metadata.requires("lerobot_rl") or ())
    return [each for each in listed if not each.marker or each.marker.evaluate({"extra": extra})]


def _faults(requirements: list[Requirement]) -> list[str]:
    return [
        f"{each.name} is {version or 'missing'}, but must be {each.specifier}"
        for each in requirements
        if not (version := _version(each.name)) or not each.specifier.contains(version, prereleases=True)
    ]


def _version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None
