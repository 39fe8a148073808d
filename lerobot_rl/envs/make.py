"""`make_env`, `make_expert` and `make_teleop`."""

import contextlib
import functools
import importlib
import inspect
import json
import pkgutil
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector import VectorEnv
from tensordict.nn import TensorDictModule
from torchrl.envs import Compose, EnvBase, ParallelEnv, Transform, TransformedEnv

from lerobot_rl.config.plain import plain
from lerobot_rl.config.registry import Lazy
from lerobot_rl.envs.adapter import GymnasiumEnv
from lerobot_rl.envs.batch import EnvList
from lerobot_rl.envs.like import Like
from lerobot_rl.envs.registry import (
    ENVS,
    GYMNASIUM_EXTRAS,
    TELEOPERATORS,
    for_another_process,
    is_arm,
    is_leader,
    load,
    spec_of,
)
from lerobot_rl.envs.rendering import choose_backend
from lerobot_rl.envs.traits import data_spec_of, is_hardware
from lerobot_rl.envs.vector import batch_of, has_hardware
from lerobot_rl.envs.wrappers.intervention import InterventionWrapper, Teleoperator
from lerobot_rl.envs.wrappers.pacing import Paced
from lerobot_rl.errors import ConfigError, LeRobotRLError, check_count, check_keywords, import_extra, suggestion
from lerobot_rl.robots.setups import Setup
from lerobot_rl.spec.episode import STATE, as_key

_NO_BATCH = "A robot, or an env with a teleoperator, cannot be batched. Leave out num_envs."
_RENDERED: dict[str, Any] = {"render_mode": "rgb_array"}


def make_env(
    env: str | gymnasium.Env | VectorEnv | Callable[[], gymnasium.Env | VectorEnv] = "so101_lift",
    *,
    num_envs: int | None = None,
    parallel: bool = False,
    transform: Transform | None = None,
    info: bool = True,
    fps: float | None = None,
    wrap: Callable[[gymnasium.Env], gymnasium.Env] | None = None,
    teleop: str | Mapping[str, Any] | Teleoperator | None = None,
    like: Any = None,
    **options: Any,
) -> EnvBase:
    """A TorchRL env whose observations are named and laid out as a dataset's are.

    Wrappers go around the env in this order, from the inside out: `fps`, `wrap`, `teleop` and `transform`.

    A picture that is not uint8 is scaled from its Box's bounds to 0–255. Other arrays keep their values: without a
    name, a small matrix is flattened into `state`, and a larger one is `map`. Where an env takes whole numbers,
    policies act in floats, which are rounded and clipped for the env; episodes keep the floats.

    Args:
        env: One of our names or a registered one; a Gymnasium id, as "package:Id" if a package registers it; a
            Gymnasium env or vector env; or a function that makes one.
        num_envs: Make a batch of this many. Hardware and teleoperators are never batched.
        parallel: Run each env of that batch in a process of its own.
        transform: A TorchRL transform, of which the env gets a copy.
        info: Carry the numbers in the env's `info` under "info"; buffers do not store them. To learn its keys, the env
            is reset and given one neutral action, unless it has `is_hardware = True`, as our "robot" has.
        fps: Pace the env in real time, at this many steps a second.
        wrap: A function that adds Gymnasium wrappers, such as a reward classifier's `wrap`.
        teleop: Lets an operator intervene: a teleoperator, its name, or a mapping of `name` and its options. It is
            closed with the env.
        like: A dataset or an agent. The "robot" takes each option that is left out from it: its kind of arm, control,
            units, rate, cameras' sizes and crops. Any env that conflicts with it is refused.
        **options: For the env's constructor. The "robot" takes the `name` of an arm from `lerobot-rl setup`, for its
            port, calibration, cameras, workspace and leader. An option that is given as well wins.

    Example:
        ```python
        env = lr.make_env("Pendulum-v1", num_envs=4)
        print(env.reset()["observation", "state"].shape)  # [4, 3]
        ```
    """
    choose_backend()
    options, teleop = plain(options), plain(teleop)
    if num_envs is not None and (teleop is not None or declares_hardware(env)):
        raise ConfigError(_NO_BATCH)
    if options and isinstance(env, gymnasium.Env | VectorEnv):
        raise ConfigError(
            f"This env is already made, so it cannot be given {', '.join(options)}. Pass its id or its class instead."
        )
    if fps is not None and is_arm(env):  # which must wait between acting and sensing
        options = options | {"fps": fps}
        fps = None
    spare_cameras: set[str] = set()
    if is_arm(env) and "name" in options:
        setup = Setup.load(options.pop("name"))
        spare_cameras = {name for name in setup.env.get("cameras", ()) if name not in (options.get("cameras") or ())}
        options, teleop = setup.env_options(options), _with_leader_of(setup, teleop)
    if like is not None:
        like = Like.of(like)
        options = like.robot_options(options, spare_cameras) if is_arm(env) else options
    if num_envs is None:
        made = _make_unbatched(env, options, fps, wrap, teleop, info)
        if isinstance(env, str) and wrap is None and transform is None:
            made.recipe = _as_json({"id": env} | options | ({} if info else {"info": False}))
            made.exceeds_recipe = fps is not None or teleop is not None
    elif isinstance(env, gymnasium.Env | VectorEnv):
        raise ConfigError("A batch needs an id or a function that makes an env, not an env.")
    elif parallel:
        in_worker = functools.partial(_make_in_worker, for_another_process(env), options, fps, wrap, info)
        workers = [{"worker": number} for number in range(check_count("num_envs", num_envs))]
        made = ParallelEnv(num_envs, in_worker, create_env_kwargs=workers, mp_start_method="spawn")  # forks hang in EGL
    else:
        members = [_make_member(env, options, fps, wrap) for _ in range(check_count("num_envs", num_envs))]
        if len({id(member.unwrapped) for member in members}) < num_envs:
            raise ConfigError("A batch needs a function that makes a new env each time, but this one returns the same.")
        made = GymnasiumEnv(EnvList(members, info=info), batched=True)
    made = made if transform is None else TransformedEnv(made, _for_env(transform))
    if like is not None:
        with contextlib.ExitStack() as on_conflict:
            on_conflict.callback(made.close)
            like.check(data_spec_of(made))
            on_conflict.pop_all()
    return made


def make_expert(env: str = "so101_lift") -> TensorDictModule:
    """The scripted policy that solves a registered env, single or batched.

    It reads positions from `info`, so it also works where the env observes only cameras.

    Args:
        env: The name of one of our envs, or of one that was registered with an expert.

    Example:
        ```python
        (episode,) = lr.rollout(lr.make_env("so101_lift"), lr.make_expert("so101_lift"), seed=0)
        print(episode["next", "success"][-1])
        ```
    """
    spec = spec_of(env)
    if spec is None or spec.expert is None:
        with_experts = [name for name, each in ENVS.items() if each.expert]
        raise ConfigError(f"'{env}' has no scripted expert. {suggestion(str(env), with_experts)}")
    in_keys = [STATE, *(("info", name) for name in spec.privileged)]
    signature = ",".join(f"({key[-1]})" for key in in_keys) + "->(action)"
    batched = np.vectorize(load(spec.expert), signature=signature)

    def act(*inputs: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(batched(*(value.numpy() for value in inputs)))

    return TensorDictModule(act, in_keys=in_keys, out_keys=["action"])


def make_teleop(settings: str | Mapping[str, Any]) -> Teleoperator | None:
    """A teleoperator from its name, or from a mapping of `name` and its options. The name "none" gives None."""
    options = {"name": settings} if isinstance(settings, str) else dict(settings)
    if (name := options.pop("name", None)) == "none":
        return None
    return _build(str(name), TELEOPERATORS.find(str(name)).make, options)


def class_of(env: object) -> object:
    """What `make_env` would call to make an env, found without making one. None if that cannot be told."""
    if not isinstance(env, str):
        return env
    if env in ENVS:
        return load(ENVS[env].make)
    choose_backend()
    module, _, name = env.rpartition(":")
    with contextlib.suppress(gymnasium.error.Error, AttributeError, ImportError, TypeError):  # making it says why
        if module:
            importlib.import_module(module)
        entry = gymnasium.spec(name).entry_point
        return pkgutil.resolve_name(entry) if isinstance(entry, str) else entry
    return None


def declares_hardware(env: object) -> bool:
    """Whether an env's id or class says `is_hardware`. Once it is made, `traits.is_hardware` sees its wrappers too."""
    return getattr(class_of(env), "is_hardware", False) is True


def _with_leader_of(setup: Setup, teleop: Any) -> Any:
    settings = {"name": teleop} if isinstance(teleop, str) else teleop
    if isinstance(settings, Mapping) and is_leader(settings.get("name")):
        return setup.leader_options() | dict(settings)
    return teleop


def _as_json(recipe: dict[str, Any]) -> dict[str, Any] | None:
    try:
        return json.loads(json.dumps(recipe))
    except (TypeError, ValueError):
        return None


def _make_unbatched(
    env: Any, options: dict[str, Any], fps: float | None, wrap: Any, teleop: Any, info: bool
) -> GymnasiumEnv:
    """Without `num_envs`. A vector env is a batch all the same."""
    env = _instance_of(env, options)
    if isinstance(env, VectorEnv):
        if teleop is not None or has_hardware(env):
            raise ConfigError("A robot, or an env with a teleoperator, cannot be batched. Pass one env.")
        if fps is not None or wrap is not None:
            raise ConfigError("fps and wrap go around single envs. Pass an id or a function, with num_envs=.")
        return GymnasiumEnv(batch_of(env, info=info), batched=True)
    env = _wrapped(env, fps, wrap)
    if isinstance(teleop, str | Mapping):
        teleop = make_teleop(teleop)
    if teleop is not None:
        env = InterventionWrapper(env, teleop)
    return GymnasiumEnv(EnvList([env], info=info), batched=False)


def _make_member(env: Any, options: dict[str, Any], fps: float | None, wrap: Any) -> gymnasium.Env:
    member = _wrapped(_instance_of(env, options), fps, wrap)
    if is_hardware(member):
        member.close()
        raise ConfigError(_NO_BATCH)
    return member


def _make_in_worker(
    env: Any, options: dict[str, Any], fps: float | None, wrap: Any, info: bool, worker: int
) -> GymnasiumEnv:
    return GymnasiumEnv(EnvList([_make_member(env, options, fps, wrap)], info=info), batched=False, worker=worker)


def _instance_of(env: Any, options: dict[str, Any]) -> Any:
    if isinstance(env, str) or (callable(env) and not isinstance(env, gymnasium.Env)):
        return _construct(env, options)
    return env


def _wrapped(env: Any, fps: float | None, wrap: Any) -> gymnasium.Env:
    if isinstance(env, VectorEnv):
        raise ConfigError("A vector env is a batch already. Leave out num_envs.")
    if not isinstance(env, gymnasium.Env):
        raise ConfigError(f"Expected a Gymnasium env, its id, or a function that makes one, not {type(env).__name__}.")
    if fps is not None:
        env = Paced(env, fps)
    return env if wrap is None else wrap(env)


def _construct(env: str | Callable[..., Any], options: dict[str, Any]) -> Any:
    try:
        if not isinstance(env, str):
            return env(**options)
        if env not in ENVS:
            return _make_by_gymnasium(env, options)
        spec = ENVS[env]
        if spec.extra:
            import_extra(*spec.extra)
        return _build(env, spec.make, options)
    except LeRobotRLError:
        raise
    except (gymnasium.error.Error, AssertionError, ImportError, KeyError, TypeError, ValueError) as error:
        name = env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)
        reason = str(error).split(" was raised from")[0]
        if isinstance(error, gymnasium.error.NameNotFound | gymnasium.error.NamespaceNotFound):
            reason += f" Our own envs: {', '.join(ENVS)}."
            if ":" not in name:
                reason += f" If a package registers this one, write its id as package:{name}."
        elif isinstance(error, AssertionError | KeyError | ValueError):
            reason = f"it raised {error!r}. Check its id and options" + (f": {options}." if options else ".")
        raise ConfigError(f"Cannot make the env '{name}': {reason}") from error


def _build(name: str, make: Lazy, options: dict[str, Any]) -> Any:
    kind = load(make)
    check_keywords(options, inspect.signature(kind).parameters.values(), name, "option")
    return kind(**options)


def _make_by_gymnasium(name: str, options: dict[str, Any]) -> gymnasium.Env:
    module = name.rpartition(":")[0]
    if module in GYMNASIUM_EXTRAS:
        import_extra(module, GYMNASIUM_EXTRAS[module])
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
