"""Set a robot up once, under a name that the other commands then take as robot=NAME. Torque stays off.

lerobot-rl setup desk port=/dev/ttyACM0 cameras.front=/dev/video0 cameras.wrist=/dev/video2 leader.port=/dev/ttyACM1
lerobot-rl setup desk port=/dev/ttyACM2
lerobot-rl setup pair left=desk right=bench cameras.top=/dev/video4
lerobot-rl setup lab lerobot.type=lekiwi_client lerobot.remote_ip=ADDRESS limits.x.vel=[-0.1,0.1] max_speed=60
lerobot-rl setup

It looks in LeRobot's folders for the calibration that each arm's servos hold, or else has you measure one. Then it has
you record a workspace. Run again, it changes what you give and keeps the rest. Without a name, it lists the set-ups.
One of LeRobot's robots is checked but not connected, since that would power it.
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
from lerobot_rl.robots.data_spec import SIDES, usual_units
from lerobot_rl.robots.from_lerobot import camera_sources, lerobot_robot, lerobot_teleoperator, nested
from lerobot_rl.robots.homing import holds
from lerobot_rl.robots.kinds import arm_kind
from lerobot_rl.robots.limits import NoLimits
from lerobot_rl.robots.make import make_robot, ports_of
from lerobot_rl.robots.options import ArmOptions, Kind, Model, Timeout, Tool
from lerobot_rl.robots.servos.bus import BAUD_RATE, TIMEOUT
from lerobot_rl.robots.setups import PER_CAMERA, Setup, names_one_device, saved_setups, setup_path
from lerobot_rl.robots.workspace import read_workspace

_ANY_FPS = 30  # for a robot that is made only to be checked

Found = Annotated[str | None, "an id in LeRobot's folders, or a JSON file; by default the one that the servos hold"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class LeaderOptions:
    port: Annotated[str | None, "of a leader arm; null removes the leader"] = None
    calibration: Found = None
    lerobot: Annotated[Any, "in place of port, one of LeRobot's teleoperators: leader.lerobot.type=so101_leader"] = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    port: Annotated[str | None, "`lerobot-rl scan` lists them"] = None
    left: Annotated[str | None, "in place of port, the set-up of a pair's left arm"] = None
    right: Annotated[str | None, "and that of its right arm"] = None
    lerobot: Annotated[Any, "in place of port, one of LeRobot's robots: lerobot.type=NAME, and its own options"] = None
    limits: Annotated[Any, "each action's range, in its units: limits.elbow_flex.pos=[-90,90]"] = None
    max_speed: Annotated[Any, "radians a second; for LeRobot's robots in the actions' units, and also by name"] = None
    velocities: Annotated[Any, "the actions of LeRobot's robot that go to zero at a stop, if not so named"] = None
    arm: Kind = ArmOptions.arm
    calibration: Found = None
    cameras: Annotated[
        Any, "each a device, a video file, emulator or null; or LeRobot's, as cameras.front.type=NAME"
    ] = None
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
        raise ConfigError("Give the robot one name, as in: lerobot-rl setup desk port=/dev/ttyACM0")
    is_new = not (path := setup_path(names[0])).exists()
    is_arm = not typed & {*SIDES, "lerobot"} and options.lerobot is None
    setup = _changed(
        Setup(path, {"arm": options.arm} if is_arm else {}) if is_new else Setup.read(path), options, typed
    )
    if not names_one_device(setup.env):
        raise ConfigError(
            "port= is required, which `lerobot-rl scan` lists; or in its place left= and right=, or lerobot.type=."
        )
    if "lerobot" in setup.leader:
        lerobot_teleoperator(setup.leader["lerobot"])
    if "port" in setup.env:
        _set_up_arm(setup, options, is_new=is_new)
    else:
        _check_robot(setup, typed)
    setup.save()
    print(f"Saved {path}\nUse it with robot={names[0]}")


def _check_robot(setup: Setup, typed: set[str]) -> None:
    """A pair, or one of LeRobot's. The latter is saved without its limits too, which demonstrations can give."""
    if of_an_arm := sorted(
        typed & {"arm", "calibration", "workspace", "model", "tool"} | setup.leader.keys() & {"port"}
    ):
        where = "each arm's own set-up" if "left" in setup.env else "one of our own arms"
        raise ConfigError(f"{of_an_arm[0].replace('port', 'leader.port')}= is for {where}.")
    env = setup.with_sides().env
    _check_cameras(env)
    if "lerobot" in env:
        print(f"Its actions are {', '.join(lerobot_robot(env['lerobot']).action_features)}.")
    try:
        make_robot(_ANY_FPS, {"arm": ArmOptions.arm} | env)
    except NoLimits as error:
        print(error)


def _set_up_arm(setup: Setup, options: Options, *, is_new: bool) -> None:
    wanted = (options.workspace or "").lower()
    if wanted == "false":
        setup.env.pop("workspace", None)
    elif wanted not in ("", "true"):
        setup.env["workspace"] = read_workspace(str(options.workspace)).tolist()

    _check_cameras(setup.env)  # before anybody is asked to do anything
    setup.env["calibration"] = _calibration(_reaching(setup.env), setup.path.stem, leader=False)
    if "port" in setup.leader:
        setup.leader["calibration"] = _calibration(_reaching(setup.leader_options()), setup.path.stem, leader=True)
    model, tool = setup.env.get("model"), setup.env.get("tool", Options.tool)
    has_model = model or arm_kind(_reaching(setup.env).arm).fits_so101
    if wanted == "true" or (is_new and not wanted and has_model):
        setup.env["workspace"] = guided.record_workspace(_reaching(setup.env), model, tool).tolist()
    if setup.env.keys() & {"limits", "max_speed", "velocities"}:
        make_robot(_ANY_FPS, setup.env | {"control": "joints", "units": usual_units(_reaching(setup.env).arm)})


def _changed(setup: Setup, options: Options, typed: set[str]) -> Setup:
    """With the options that were `typed`. Null removes one."""
    plain = ("port", "arm", "calibration", "model", "tool", "baud_rate", "timeout", "velocities", *SIDES)
    given = {name: _absolute(getattr(options, name), name) for name in plain if name in typed}
    for key in ("lerobot", "limits", "max_speed"):
        if key in typed or getattr(options, key) is not None:
            given[key] = getattr(options, key)
    for key in ("limits", "max_speed"):
        if isinstance(given.get(key), Mapping):
            given[key] = {spelled(name): value for name, value in given[key].items()}
    for key in PER_CAMERA:
        if not isinstance(by_camera := getattr(options, key), Mapping | None):
            raise ConfigError(f"{key} goes by the camera's name, as in {key}.front=…")
        if by_camera:
            by_camera = capture_settings(by_camera) if key == "capture" else by_camera
            given[key] = {spelled(name): _absolute(value, key) for name, value in by_camera.items()}
    for name, settings in given.get("capture", {}).items():
        given["capture"][name] = setup.env.get("capture", {}).get(name, {}) | settings
    env = setup.env_options(given)
    if env.get("lerobot"):
        env["lerobot"] = _lerobots(env["lerobot"], "lerobot")
    if env.get("cameras"):
        env["cameras"] = camera_sources(env["cameras"])
    return Setup(setup.path, _without_none(env), _changed_leader(setup.leader, options.leader, typed))


def _changed_leader(before: Mapping[str, Any], options: LeaderOptions, typed: set[str]) -> dict[str, Any]:
    """A leader of one kind takes the place of one of the other."""
    if options.lerobot:
        given = options.lerobot
        merged = before.get("lerobot", {}) | given if isinstance(given, dict) else given
        return {"lerobot": _lerobots(merged, "leader.lerobot")}
    leader = {name: _absolute(value, name) for name, value in vars(options).items() if f"leader.{name}" in typed}
    leader = _without_none({**before, **leader} | ({"lerobot": None} if options.port else {}))
    if "port" not in leader and options.calibration:
        raise ConfigError("leader.calibration needs leader.port too.")
    return leader if leader.keys() & {"port", "lerobot", *SIDES} else {}


def _lerobots(given: Any, name: str) -> dict[str, Any]:
    """LeRobot's own options. Its ids are text, even where they look like numbers."""
    options = nested(given, name)
    if "id" in options:
        options["id"] = str(options["id"])
    if "calibration_dir" in options:
        options["calibration_dir"] = str(Path(str(options["calibration_dir"])).expanduser().absolute())
    return options


def _without_none(options: Mapping[str, Any]) -> dict[str, Any]:
    """A `reset_pause` of None stays, since it means something."""
    kept = {name: value for name, value in options.items() if value is not None or name == "reset_pause"}
    return {name: _without_none(value) if isinstance(value, Mapping) else value for name, value in kept.items()}


def _absolute(value: Any, option: str) -> Any:
    """A file is named from the root, so that the set-up serves in any working directory. Links are kept."""
    if not isinstance(value, str) or option not in ("port", "calibration", "model", "cameras", *SIDES):
        return value
    is_file = "/" in value or value.lower().endswith((".json", ".yaml", ".yml"))
    is_file |= option not in SIDES and Path(value).is_file()
    return str(Path(value).expanduser().absolute()) if is_file and "://" not in value else value


def _reaching(options: Mapping[str, Any]) -> ArmOptions:
    names = {each.name for each in dataclasses.fields(ArmOptions)}
    return ArmOptions(**{name: value for name, value in options.items() if name in names})


def _check_cameras(env: Mapping[str, Any]) -> None:
    cameras = CameraGroup(env.get("cameras"), None, env.get("crop"), 30, env.get("capture"))
    try:
        cameras.start(ports_of(env))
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
