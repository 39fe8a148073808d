"""Envs and teleoperators by name, with what must be known of each before it is made."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lerobot_rl.config import registry
from lerobot_rl.config.registry import Lazy, Registry
from lerobot_rl.envs.rendering import choose_backend
from lerobot_rl.errors import ConfigError

ARM = "robot"
"""The env that `robot=NAME` stands for."""

GYMNASIUM_EXTRAS = {"gymnasium_robotics": "fetch", "gym_pusht": "pusht"}
"""The modules that register envs of our experiments, and the extra that installs each."""


class EnvSpec(NamedTuple):
    make: Lazy  # a Gymnasium env's class; its keywords are the env's options
    expert: Lazy | None = None  # from the state and the `privileged` values to an action
    privileged: tuple[str, ...] = ("cube_position",)  # what the expert reads from `info`
    demonstrations: str | None = None  # the bundled dataset that fits it without cameras
    extra: tuple[str, str] | None = None  # a module that it needs, and the extra that installs it
    is_arm: bool = False  # it paces itself, takes a set-up, and runs as its data was made


class TeleopSpec(NamedTuple):
    make: Lazy
    is_person: bool = True
    is_leader: bool = False  # a second arm, whose port a set-up has
    moves_joints: bool = False  # it can give an arm joint goals, as LeRobot records them


_SIM = "lerobot_rl.envs.sim"

ENVS = Registry(
    "env",
    {
        "so101_lift": EnvSpec(
            f"{_SIM}.so101.lift:SO101Lift", f"{_SIM}.so101.expert:expert_action", demonstrations="so101_lift"
        ),
        "so101_insert": EnvSpec(
            f"{_SIM}.so101.insert:SO101Insert",
            f"{_SIM}.so101.insert_expert:expert_action",
            privileged=("hole_position", "peg_position"),
        ),
        "xarm_lift": EnvSpec(f"{_SIM}.xarm.tasks:XArmLift", f"{_SIM}.xarm.expert:lift_action"),
        "xarm_push": EnvSpec(
            f"{_SIM}.xarm.tasks:XArmPush",
            f"{_SIM}.xarm.expert:push_action",
            privileged=("cube_position", "goal_position"),
        ),
        "panda_pick": EnvSpec(
            f"{_SIM}.panda.pick:PandaPick", f"{_SIM}.panda.expert:expert_action", extra=("gym_hil", "panda")
        ),
        "metaworld": EnvSpec(
            f"{_SIM}.metaworld:MetaWorld", f"{_SIM}.metaworld:expert_action", privileged=("scripted_action",)
        ),
        ARM: EnvSpec("lerobot_rl.envs.real.env:RobotEnv", f"{_SIM}.so101.expert:expert_action", is_arm=True),
    },
    importable=True,
)
TELEOPERATORS = Registry(
    "teleoperator",
    {
        "keyboard": TeleopSpec("lerobot_rl.envs.teleop.devices:KeyboardTeleop"),
        "gamepad": TeleopSpec("lerobot_rl.envs.teleop.devices:GamepadTeleop"),
        "browser": TeleopSpec("lerobot_rl.envs.teleop.devices:BrowserTeleop"),
        "leader": TeleopSpec("lerobot_rl.envs.teleop.leader:LeaderTeleop", is_leader=True, moves_joints=True),
        "scripted": TeleopSpec("lerobot_rl.envs.teleop.scripted:ScriptedTeleop", is_person=False, moves_joints=True),
    },
)


def register_env(
    name: str, env: Callable[..., Any], *, expert: Callable[..., Any] | None = None, privileged: Sequence[str] = ()
) -> None:
    """Let `make_env`, `make_expert` and `train` know an env by a name.

    Args:
        name: Any but "gym" and "none". Registering a name again replaces it.
        env: A Gymnasium env's class, or a function that makes one. Its keywords become the env's options.
        expert: A scripted policy, for `make_expert` and `dataset="scripted"`. It is given the `state` observation and
            then each `privileged` entry of `info`, as NumPy vectors, and returns the action.
        privileged: The names of those entries.

    Example:
        ```python
        import gymnasium

        def moon_pendulum(gravity=1.6):
            return gymnasium.make("Pendulum-v1", g=gravity)

        lr.register_env("moon_pendulum", moon_pendulum)
        env = lr.make_env("moon_pendulum", gravity=2.0)
        ```
    """
    if not callable(env) or not (expert is None or callable(expert)):
        raise ConfigError(f"register_env takes a class or a function for the env and its expert, not {env!r}.")
    if name in ("gym", "none"):
        raise ConfigError(f"env={name} is taken. Choose another name.")
    ENVS.register(name, EnvSpec(env, expert, tuple(privileged)))


def spec_of(env: object) -> EnvSpec | None:
    """None for anything but a registered name."""
    return ENVS.get(env) if isinstance(env, str) else None


def is_arm(env: object) -> bool:
    spec = spec_of(env)
    return spec is not None and spec.is_arm


def is_person(teleop: object) -> bool:
    """Of a teleoperator's name."""
    return isinstance(teleop, str) and teleop in TELEOPERATORS and TELEOPERATORS[teleop].is_person


def is_leader(teleop: object) -> bool:
    return isinstance(teleop, str) and teleop in TELEOPERATORS and TELEOPERATORS[teleop].is_leader


def moves_joints(teleop: object) -> bool:
    return isinstance(teleop, str) and teleop in TELEOPERATORS and TELEOPERATORS[teleop].moves_joints


def for_another_process(env: Any) -> Any:
    """What `make_env` takes, without a name that only this process has registered."""
    spec = spec_of(env)
    return spec.make if spec and env not in ENVS.built_in else env


def load(lazy: Lazy) -> Any:
    choose_backend()  # first, because MuJoCo fixes its rendering backend when it is imported
    return registry.load(lazy)
