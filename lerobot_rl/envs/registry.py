"""`make_env`, `make_expert` and `make_teleop`."""

import functools
import inspect
import pkgutil
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from tensordict.nn import TensorDictModule
from torchrl.envs import Compose, EnvBase, ParallelEnv, SerialEnv, Transform, TransformedEnv

from lerobot_rl.envs.adapter import GymnasiumEnv
from lerobot_rl.envs.rendering import choose_backend
from lerobot_rl.envs.wrappers.pacing import Paced
from lerobot_rl.envs.wrappers.takeover import Takeover, Teleoperator
from lerobot_rl.episode import STATE, as_key
from lerobot_rl.errors import ConfigError, LeRobotRLError, check_count, check_known, suggestion


class _Task(NamedTuple):
    """Where an env and its expert are. They are imported late, because MuJoCo fixes its rendering backend on import."""

    env: str
    expert: str
    privileged: tuple[str, ...] = ("cube_position",)  # what the expert reads from `info`


_OWN_ENVS = {
    "so101_lift": _Task("sim.so101.lift:SO101Lift", "sim.so101.expert:expert_action"),
    "xarm_lift": _Task("sim.xarm.tasks:XArmLift", "sim.xarm.expert:lift_action"),
    "xarm_push": _Task("sim.xarm.tasks:XArmPush", "sim.xarm.expert:push_action", ("cube_position", "goal_position")),
    "panda_pick": _Task("sim.panda.pick:PandaPick", "sim.panda.expert:expert_action"),
    "robot": _Task("real.env:RobotEnv", "sim.so101.expert:expert_action"),
}
_TELEOPERATORS = {
    "keyboard": "teleop.devices:KeyboardTeleop",
    "gamepad": "teleop.devices:GamepadTeleop",
    "leader": "teleop.devices:LeaderTeleop",
    "scripted": "teleop.scripted:ScriptedTeleop",
}
_RENDERED: dict[str, Any] = {"render_mode": "rgb_array"}


def make_env(
    env: str | gymnasium.Env | Callable[[], gymnasium.Env] = "so101_lift",
    *,
    num_envs: int | None = None,
    parallel: bool = False,
    transform: Transform | None = None,
    info: bool = True,
    fps: float | None = None,
    wrap: Callable[[gymnasium.Env], gymnasium.Env] | None = None,
    teleop: str | Mapping[str, Any] | Teleoperator | None = None,
    **options: Any,
) -> EnvBase:
    """A TorchRL env for one of our own names, a Gymnasium id, a Gymnasium env, or a function that makes one.

    `options` go to the env's constructor. `num_envs` gives a batch, in processes of their own if `parallel`.
    To learn the keys of `info`, the env is reset and given one neutral action; on hardware of your own, pass
    `info=False`. Our "robot" is never moved by being made.

    Around the env go, from the inside out: pacing at `fps` steps a second; whatever `wrap` adds, such as a learned
    reward; and takeover by `teleop`, which is a teleoperator or what `make_teleop` takes, and is closed with the env.
    """
    choose_backend()
    if num_envs is not None and (env == "robot" or teleop is not None):
        raise ConfigError("A robot, or an env with a teleoperator, cannot be batched. Leave out num_envs.")
    if env == "robot" and fps is not None:  # it keeps its own time, because it must wait between acting and sensing
        options, fps = options | {"fps": fps}, None
    in_worker = parallel and num_envs is not None
    single = functools.partial(_make_single, env, options, fps, wrap, teleop, info=info, in_worker=in_worker)
    if num_envs is None:
        made = single()
    elif isinstance(env, gymnasium.Env):
        raise ConfigError("A batch needs an id or a function that makes an env, not an env.")
    elif parallel:
        made = ParallelEnv(check_count("num_envs", num_envs), single, mp_start_method="spawn")  # forks can hang in EGL
    else:
        made = SerialEnv(check_count("num_envs", num_envs), single)
    return made if transform is None else TransformedEnv(made, _for_env(transform))


def make_expert(env: str = "so101_lift") -> TensorDictModule:
    """The scripted policy that solves one of our own envs, single or batched."""
    if env not in _OWN_ENVS:
        raise ConfigError(f"'{env}' has no scripted expert. {suggestion(env, _OWN_ENVS)}")
    choose_backend()
    task = _OWN_ENVS[env]
    in_keys = [STATE, *(("info", name) for name in task.privileged)]
    signature = ",".join(f"({key[-1]})" for key in in_keys) + "->(action)"
    batched = np.vectorize(_load(task.expert), signature=signature)

    def act(*inputs: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(batched(*(value.numpy() for value in inputs)))

    return TensorDictModule(act, in_keys=in_keys, out_keys=["action"])


def make_teleop(settings: str | Mapping[str, Any]) -> Teleoperator | None:
    """A teleoperator from its name, or from a mapping of `name` and its options. The name "none" gives None."""
    options = {"name": settings} if isinstance(settings, str) else dict(settings)
    if (name := options.pop("name", None)) == "none":
        return None
    if name not in _TELEOPERATORS:
        raise ConfigError(f"There is no teleoperator '{name}'. {suggestion(str(name), _TELEOPERATORS)}")
    choose_backend()
    return _build(name, _TELEOPERATORS[name], options)


def _load(name: str) -> Any:
    return pkgutil.resolve_name(f"lerobot_rl.envs.{name}")


def _make_single(
    env: Any, options: dict[str, Any], fps: float | None, wrap: Any, teleop: Any, *, info: bool, in_worker: bool
) -> GymnasiumEnv:
    if isinstance(env, str) or (callable(env) and not isinstance(env, gymnasium.Env)):
        env = _construct(env, options)
    if isinstance(env, gymnasium.vector.VectorEnv):
        raise ConfigError(
            "A Gymnasium vector env is not supported. Pass the id, or a function that makes one env, "
            f"with num_envs={env.num_envs}; parallel=True gives each its own process."
        )
    if not isinstance(env, gymnasium.Env):
        raise ConfigError(f"Expected a Gymnasium env, its id, or a function that makes one, not {type(env).__name__}.")
    env = env if fps is None else Paced(env, fps)
    env = env if wrap is None else wrap(env)
    teleop = make_teleop(teleop) if isinstance(teleop, str | Mapping) else teleop
    return GymnasiumEnv(env if teleop is None else Takeover(env, teleop), info=info, in_worker=in_worker)


def _construct(env: str | Callable[..., Any], options: dict[str, Any]) -> Any:
    try:
        if not isinstance(env, str):
            return env(**options)
        return _build(env, _OWN_ENVS[env].env, options) if env in _OWN_ENVS else _make_registered(env, options)
    except LeRobotRLError:
        raise
    except (gymnasium.error.Error, AssertionError, ImportError, KeyError, TypeError, ValueError) as error:
        name = env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)
        reason = str(error).split(" was raised from")[0]
        if isinstance(error, gymnasium.error.NameNotFound):
            reason += f" Our own envs: {', '.join(_OWN_ENVS)}."
        elif isinstance(error, AssertionError | KeyError | ValueError):
            reason = f"it raised {error!r}. Check its id and options" + (f": {options}." if options else ".")
        raise ConfigError(f"Cannot make the env '{name}': {reason}") from error


def _build(name: str, location: str, options: dict[str, Any]) -> Any:
    kind = _load(location)
    known = inspect.signature(kind).parameters
    check_known(options, known, f"{name} has no option")
    for option, parameter in known.items():
        if parameter.default is parameter.empty and option not in options:
            raise ConfigError(f"{name} needs the option '{option}'.")
    return kind(**options)


def _make_registered(name: str, options: dict[str, Any]) -> gymnasium.Env:
    with warnings.catch_warnings():
        # A dataset fixes the env's version, and not every env renders.
        warnings.filterwarnings("ignore", ".*(is out of date|render_mode)")
        try:
            return gymnasium.make(name, **(_RENDERED | options))
        except (AssertionError, TypeError, ValueError, gymnasium.error.Error):  # each env refuses a mode in its own way
            if "render_mode" in options:
                raise
            return gymnasium.make(name, **options)


def _for_env(transform: Transform) -> Transform:
    """A copy that the env can own. Keys under `next` are for buffers: in an env, the same transform covers them."""
    transform = transform.clone()
    for part in transform if isinstance(transform, Compose) else [transform]:
        if part.in_keys and len(part.in_keys) == len(part.out_keys):
            pairs = [pair for pair in zip(part.in_keys, part.out_keys, strict=True) if as_key(pair[0])[0] != "next"]
            if 0 < len(pairs) < len(part.in_keys):
                part.in_keys, part.out_keys = map(list, zip(*pairs, strict=True))
    return transform
