"""A run's envs, with what goes around them: a pace, a learned reward and a teleoperator."""

import contextlib
import dataclasses
import functools
import importlib.util
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
from torchrl.envs import EnvBase

from lerobot_rl.agents.contract import is_same_in_batches
from lerobot_rl.agents.lerobot.agent import LeRobotAgent
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.config.options import OBJECT, leaves
from lerobot_rl.data.readers import minari
from lerobot_rl.envs.like import Like
from lerobot_rl.envs.make import declares_hardware, make_env
from lerobot_rl.envs.registry import GYMNASIUM_EXTRAS, for_another_process, moves_joints
from lerobot_rl.envs.traits import is_attended, is_hardware, recipe_of
from lerobot_rl.errors import ConfigError
from lerobot_rl.media import jpeg
from lerobot_rl.robots.data_spec import usual_units
from lerobot_rl.robots.make import NAMING, is_driver, is_pair
from lerobot_rl.runs.choices import EnvChoice, TeleopChoice
from lerobot_rl.runs.options import CollectionOptions, EvalOptions, RunOptions, ScoreOptions
from lerobot_rl.spec.data_spec import DataSpec
from lerobot_rl.training.checkpoints import LeRobotCheckpoint
from lerobot_rl.training.reward import RewardClassifier, load_classifier

NEEDS_ENV = "This needs an env: pass env=so101_lift, or env=gym env.id=NAME."
WATCHABLE_FPS = 10
_AS_LEROBOT: dict[str, Any] = {"control": "joints", "fps": 30, "image_size": None}
_SCORED_AT_ONCE = 10  # envs; with more, making them costs more than the policy's calls save
_PERSONS_EPISODE = 30  # seconds
_NEVER_INHERITED = (
    "reset_pause",
    "any_calibration",
    "noiseless",
)  # from a run or checkpoint: each lifts a guard


@dataclasses.dataclass(frozen=True)
class Envs:
    """Makes the env of `choice`, or calls the user's `factory`. A `ready` env serves wherever it can as it is."""

    choice: EnvChoice
    factory: Callable[..., Any] | None = None
    ready: EnvBase | None = None
    guard: Callable[[EnvBase], contextlib.AbstractContextManager] = contextlib.nullcontext  # around each that is open

    @property
    def kind(self) -> Any:
        """What `make_env` is given."""
        return self.factory or self.choice.name

    def make(self, **around: Any) -> EnvBase:
        """A new env. `around` are options of `make_env`, and only they can ask for a batch."""
        if not self.kind:
            raise ConfigError(NEEDS_ENV)
        if self.kind == OBJECT:
            needs = f"cannot be given {' or '.join(around)}" if around else "cannot be made again"
            raise ConfigError(
                f"This run's env is a Python object, which {needs}. Give lerobot_rl.train an id or a function that "
                "makes the env, or the env with all that it needs."
            )
        self._check_consent(declares_hardware(self.kind))
        if self.factory and not (around or self.choice.of_one_env):  # it may make a TorchRL env
            return env if isinstance(env := self.factory(), EnvBase) else make_env(env)
        env = make_env(self.kind, **{**self.choice.of_one_env, **around})
        try:
            self._check_consent(is_hardware(env))  # making it has moved nothing
        except ConfigError:
            env.close()
            raise
        return env

    @contextlib.contextmanager
    def open(self, **around: Any) -> Iterator[EnvBase]:
        """An env for a while. One that was given ready stays open for its owner."""
        if self.ready is not None and not around:
            with self.guard(self.ready):
                yield self.ready
        else:
            with contextlib.closing(self.make(**around)) as env, self.guard(env):
                yield env

    def for_workers(self, **around: Any) -> Callable[[], EnvBase]:
        kind = for_another_process(self.kind)
        factory = kind if callable(kind) else None
        return functools.partial(Envs(self.choice, factory).make, **around)

    def _check_consent(self, hardware: bool) -> None:
        """A checkpoint or an experiment may name a device, but only a person can ask for it to be used."""
        choice = self.choice
        if hardware and not self.factory:
            for key in _naming_keys(choice):
                if key == "driver" and not choice.was_named(key):
                    raise ConfigError("This env's driver is a Python object. Give it again, or pass robot=NAME.")
                if not choice.was_named(key):
                    value = dict(leaves(choice.as_dict())).get(key) or key.rpartition(".")[2].upper()
                    by_name = ", or robot=NAME" if choice.is_arm else ""
                    raise ConfigError(
                        f"This would move an arm. To do so, name its {key} yourself: env.{key}={value}{by_name}"
                    )
            choice.check_cameras_named()
        if choice.settings.get("teleop") and not choice.was_named("teleop"):
            raise ConfigError(
                "The saved env has a teleoperator. Name it yourself, or leave it out with env.teleop=null."
            )


def _naming_keys(choice: EnvChoice) -> list[str]:
    """The settings that say which devices an env would use."""
    if not choice.is_arm:
        return ["port" if "port" in choice.settings else "id"]
    named = {key: choice.settings[key] for key in NAMING if choice.settings.get(key) is not None}
    return [key for key, _ in leaves(named)] or ["port"]


def as_recorded(env: EnvChoice, source: Any, fps: float | None = None) -> EnvChoice:
    """An arm's options as a dataset, a checkpoint or an agent says, where the user has left them alone."""
    if not env.is_arm:
        return env
    defaults = {name: option.default for name, option in env.options_of(env.name).items()}
    kept = {name: value for name, value in env.settings.items() if env.was_given(name) or value != defaults.get(name)}
    if fps:
        kept["fps"] = fps
    for name in _NEVER_INHERITED:
        if not env.was_given(name) and env.settings.get(name) is not None:
            kept[name] = defaults[name]
    taken = kept if source is None else Like.of(source).robot_options(kept, env.spare_cameras)
    has_units = taken.get("units") or is_driver(taken)
    if isinstance(source, LeRobotCheckpoint | LeRobotAgent) and not (taken.get("fps") and has_units):
        raise ConfigError(
            "A LeRobot checkpoint does not say at what rate or in which units it was trained. Give the arm env.fps= "
            "and env.units=degrees or percent; or name its dataset, with like= in record and dataset.path= in train."
        )
    return env.with_settings(taken)


def named_by_data(default: EnvChoice, data_spec: DataSpec) -> EnvChoice:
    """The simulator that a Minari dataset names, if it names one.

    Data never has hardware run, nor a package imported but those of our own extras.
    """
    name, options = data_spec.env.get("id"), data_spec.env.get("options")
    if not (isinstance(name, str) and isinstance(options, dict)):
        return default
    package = data_spec.env.get("package")
    if package in list(GYMNASIUM_EXTRAS) and importlib.util.find_spec(str(package)):
        importlib.import_module(str(package))
    are_its_own = minari.are_plain(options) and options.keys().isdisjoint(inspect.signature(make_env).parameters)
    if name not in gymnasium.registry or declares_hardware(name) or not are_its_own:
        print(f"The data is from {name}, so nothing is scored here. env.id=PACKAGE:{name} does that.", flush=True)
        return EnvChoice(None)
    print(f"The env is {name}, as the data says.", flush=True)
    limit = {"max_episode_steps": data_spec.env["max_steps"]} if "max_steps" in data_spec.env else {}
    return EnvChoice(f"{package}:{name}" if package in list(GYMNASIUM_EXTRAS) else name, options | limit)


def for_a_new_recording(env: EnvChoice, teleop: TeleopChoice) -> EnvChoice:
    """Where a leader or its scripted stand-in drives, the arm records as it does in LeRobot, unless told otherwise."""
    if not moves_joints(teleop.name) or (env.was_given("control") and env.settings["control"] != "joints"):
        return env
    defaults: dict[str, Any] = _AS_LEROBOT | lerobots_units(env)
    if teleop.is_person:
        fps = env.settings["fps"] if env.was_given("fps") else _AS_LEROBOT["fps"]
        defaults["max_steps"] = round(_PERSONS_EPISODE * fps)
    return env.with_settings({name: value for name, value in defaults.items() if not env.was_given(name)})


def lerobots_units(env: EnvChoice) -> dict[str, str]:
    """The option that puts one of our arms in them. A pair and a driver are in them already."""
    return {} if is_driver(env.settings) or is_pair(env.settings) else {"units": usual_units(env.settings["arm"])}


def load_reward(options: RunOptions) -> RewardClassifier | None:
    device = "cpu" if options.source.workers else options.device  # a worker may have no GPU
    return load_classifier(options.classifier, device=device) if options.classifier else None


def pace_of(options: CollectionOptions) -> float | None:
    is_watched = options.console or options.teleop.is_person
    for_a_person = WATCHABLE_FPS if is_watched else None
    return options.fps or options.env.settings.get("fps") or for_a_person


def for_collecting(
    options: CollectionOptions, reward: RewardClassifier | None, *, drive: bool = False
) -> dict[str, Any]:
    """Options of `make_env`. With `drive`, the teleoperator is in control throughout, and not only in interventions."""
    around = rewarded_by(reward)
    if options.teleop.name != "none":
        around["teleop"] = options.teleop.for_env() | {"drive": drive}
    if (fps := pace_of(options)) != options.env.settings.get("fps"):
        around["fps"] = fps
    return around


def frames_for(options: CollectionOptions | EvalOptions | None, spaces: Spaces, hardware: bool) -> str | None:
    """How new episodes' frames are stored, as a buffer takes it. JPEG is told, since it changes pixels."""
    large = any(jpeg.suits(field.shape) for field in spaces.unframed.cameras.values())
    asked = options.frames if options else None
    if not large or (asked or ("jpeg" if hardware else "exact")) == "exact":
        return None
    print(f"Frames are stored as JPEG, at quality {jpeg.QUALITY}. frames=exact keeps every pixel.", flush=True)
    return "jpeg"


def for_scoring(options: ScoreOptions) -> dict[str, Any]:
    return {"num_envs": options.num_envs, "parallel": options.parallel} if (options.num_envs or 1) > 1 else {}


def batched_for_scoring(
    env: EnvBase, envs: Envs, policy: object, options: ScoreOptions, stack: contextlib.ExitStack
) -> EnvBase:
    """Several envs like `env`, if only its id and options made it and the scores will be the same. Else itself."""
    is_plain = envs.ready is None and recipe_of(env) is not None and not (env.exceeds_recipe or is_hardware(env))
    if options.num_envs or options.episodes == 1 or is_attended(env) or not (is_plain and is_same_in_batches(policy)):
        return env
    return stack.enter_context(envs.open(num_envs=min(options.episodes, _SCORED_AT_ONCE), parallel=options.parallel))


def judged_by(teleop: TeleopChoice, envs: Envs) -> dict[str, Any]:
    """Options of `make_env` for scoring. Hardware cannot tell a success, so a person who is there does."""
    return {"teleop": teleop.for_env()} if teleop.is_person and declares_hardware(envs.kind) else {}


def rewarded_by(reward: RewardClassifier | None, *, only_hardware: bool = False) -> dict[str, Any]:
    if reward is None:
        return {}
    return {"wrap": functools.partial(_wrap_hardware, reward) if only_hardware else reward.wrap}


def _wrap_hardware(reward: RewardClassifier, env: gymnasium.Env) -> gymnasium.Env:
    return reward.wrap(env) if is_hardware(env) else env
