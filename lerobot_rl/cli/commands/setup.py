"""Set an arm up once, under a name that the other commands then take as robot=NAME. Torque stays off.

lerobot-rl setup desk port=/dev/ttyACM0 cameras.front=/dev/video0 cameras.wrist=/dev/video2 leader.port=/dev/ttyACM1
lerobot-rl setup desk port=/dev/ttyACM2
lerobot-rl setup

It looks in LeRobot's folders for the calibration that each arm's servos hold, or else has you measure one. Then it has
you record a workspace. Run again, it changes what you give and keeps the rest. Without a name, it lists the set-ups.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from lerobot_rl.cli import guided
from lerobot_rl.cli.config.arguments import Argument, split_paths
from lerobot_rl.cli.config.compose import compose
from lerobot_rl.errors import ConfigError, StorageError, spelled
from lerobot_rl.robots.arm import Arm
from lerobot_rl.robots.calibration import calibration_path, known_calibrations, read_calibration
from lerobot_rl.robots.cameras import CameraGroup, capture_settings
from lerobot_rl.robots.homing import holds
from lerobot_rl.robots.kinds import arm_kind
from lerobot_rl.robots.options import ArmOptions, Kind, Model, Timeout, Tool
from lerobot_rl.robots.servos.bus import BAUD_RATE, TIMEOUT
from lerobot_rl.robots.setups import PER_CAMERA, Setup, saved_setups, setup_path
from lerobot_rl.robots.workspace import read_workspace

Found = Annotated[str | None, "an id in LeRobot's folders, or a JSON file; by default the one that the servos hold"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class LeaderOptions:
    port: Annotated[str | None, "of a leader arm; null removes the leader"] = None
    calibration: Found = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    port: Annotated[str | None, "`lerobot-rl scan` lists them"] = None
    arm: Kind = ArmOptions.arm
    calibration: Found = None
    cameras: Annotated[Any, "each a device, a video file, emulator or null: cameras.front=/dev/video0"] = None
    capture: Annotated[Any, "a device's size, fps and format: capture.front.size=[720,1280]"] = None
    crop: Annotated[Any, "[top,left,height,width]: crop.front=[0,80,480,480]"] = None
    workspace: Annotated[
        str | None, "true records one, as is done at first; false is none; or a file from `lerobot-rl workspace`"
    ] = None
    leader: LeaderOptions = LeaderOptions()
    model: Model = None
    tool: Tool = "tool"
    baud_rate: int = BAUD_RATE
    timeout: Timeout = TIMEOUT


def run(arguments: Sequence[str]) -> None:
    names, rest = split_paths(arguments)
    options, typed = compose(Options, rest), {Argument.typed(each).name for each in rest}
    if not arguments:
        lines = [f"{name}  {path}" for name, path in saved_setups().items()]
        print("\n".join(lines) or "No arm is set up yet. Try: lerobot-rl setup desk port=PORT")
        return
    if len(names) != 1:
        raise ConfigError("Give the arm one name, as in: lerobot-rl setup desk port=/dev/ttyACM0")
    is_new = not (path := setup_path(names[0])).exists()
    setup = _changed(Setup(path, {"arm": options.arm}) if is_new else Setup.load(path), options, typed)
    if "port" not in setup.env:
        raise ConfigError("port= is required. `lerobot-rl scan` lists the ports.")
    wanted = (options.workspace or "").lower()
    if wanted == "false":
        setup.env.pop("workspace", None)
    elif wanted not in ("", "true"):
        setup.env["workspace"] = read_workspace(str(options.workspace)).tolist()

    _check_cameras(setup.env)  # before anybody is asked to do anything
    setup.env["calibration"] = _calibration(_reaching(setup.env), path.stem, leader=False)
    if setup.leader:
        setup.leader["calibration"] = _calibration(_reaching(setup.leader_options()), path.stem, leader=True)
    model, tool = setup.env.get("model"), setup.env.get("tool", Options.tool)
    has_model = model or arm_kind(_reaching(setup.env).arm).fits_so101
    if wanted == "true" or (is_new and not wanted and has_model):
        setup.env["workspace"] = guided.record_workspace(_reaching(setup.env), model, tool).tolist()
    setup.save()
    print(f"Saved {path}\nUse it with robot={names[0]}")


def _changed(setup: Setup, options: Options, typed: set[str]) -> Setup:
    """With the options that were `typed`. Null removes one."""
    plain = ("port", "arm", "calibration", "model", "tool", "baud_rate", "timeout")
    given = {name: _absolute(getattr(options, name), name) for name in plain if name in typed}
    for key in PER_CAMERA:
        if not isinstance(by_camera := getattr(options, key), Mapping | None):
            raise ConfigError(f"{key} goes by the camera's name, as in {key}.front=…")
        if by_camera:
            by_camera = capture_settings(by_camera) if key == "capture" else by_camera
            given[key] = {spelled(name): _absolute(value, key) for name, value in by_camera.items()}
    for name, settings in given.get("capture", {}).items():
        given["capture"][name] = setup.env.get("capture", {}).get(name, {}) | settings
    leader = {name: _absolute(value, name) for name, value in vars(options.leader).items() if f"leader.{name}" in typed}
    leader = _without_none(setup.leader | leader)
    if "port" not in leader and options.leader.calibration:
        raise ConfigError("leader.calibration needs leader.port too.")
    return Setup(setup.path, _without_none(setup.env_options(given)), leader if "port" in leader else {})


def _without_none(options: Mapping[str, Any]) -> dict[str, Any]:
    """A `reset_pause` of None stays, since it means something."""
    kept = {name: value for name, value in options.items() if value is not None or name == "reset_pause"}
    return {name: _without_none(value) if isinstance(value, Mapping) else value for name, value in kept.items()}


def _absolute(value: Any, option: str) -> Any:
    """A file is named from the root, so that the set-up serves in any working directory. Links are kept."""
    if not isinstance(value, str) or option not in ("port", "calibration", "model", "cameras"):
        return value
    is_file = "/" in value or value.lower().endswith(".json") or Path(value).is_file()
    return str(Path(value).expanduser().absolute()) if is_file and "://" not in value else value


def _reaching(options: Mapping[str, Any]) -> ArmOptions:
    names = {each.name for each in dataclasses.fields(ArmOptions)}
    return ArmOptions(**{name: value for name, value in options.items() if name in names})


def _check_cameras(env: Mapping[str, Any]) -> None:
    cameras = CameraGroup(env.get("cameras"), None, env.get("crop"), 30, env.get("capture"))
    try:
        cameras.start(env["port"])
        for name, frame in cameras.read().items():
            print(f"The camera '{name}' gives frames {frame.shape[0]} high and {frame.shape[1]} wide.")
    finally:
        cameras.stop()


def _calibration(arm: ArmOptions, name: str, *, leader: bool) -> str:
    """The id or the file of the calibration that the servos hold once this is done. A new one gets the id `name`."""
    kind, role = arm_kind(arm.arm), "leader" if leader else "arm"
    chosen = arm.calibration or _held_calibration(arm, leader=leader) or name
    path = calibration_path(chosen, kind, leader=leader)
    if path.exists():
        Arm(arm.port, arm.arm, chosen, leader=leader, baud_rate=arm.baud_rate, timeout=arm.timeout).close(hold=True)
        print(f"The {role} on {arm.port} has the calibration {path}.")
    else:
        print(f"The {role} on {arm.port} needs calibrating.")
        guided.calibrate(arm, path, leader=leader)
    return chosen


def _held_calibration(arm: ArmOptions, *, leader: bool) -> str | None:
    kind = arm_kind(arm.arm)
    with guided.open_bus(arm) as bus:
        bus.sync_read(kind.ids, "position")  # so that one error names every missing motor
        for name, path in known_calibrations(kind, leader=leader).items():
            try:
                if holds(bus, read_calibration(path, kind)):
                    return name
            except (ConfigError, StorageError):  # a legacy or damaged file, which may be any arm's
                continue
    return None
