"""Options that choose one of several kinds, such as an agent, whose settings are the keywords of that kind."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from lerobot_rl.agents.registry import agent_names, settings_of
from lerobot_rl.collect.ray.options import WorkerOptions
from lerobot_rl.config.options import REQUIRED, Choice, Origin, leaves
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.envs.registry import ENVS, TELEOPERATORS, is_arm, is_person, load
from lerobot_rl.errors import ConfigError
from lerobot_rl.robots.from_lerobot import lerobot_cameras

GYM = "gym"  # the kind of every env that is not registered with us
_BATCH = ("num_envs", "parallel")


@dataclasses.dataclass(frozen=True)
class AgentChoice(Choice):
    IS_OPEN = True  # `make_agent` checks them

    names = staticmethod(agent_names)
    parameters = staticmethod(settings_of)  # type: ignore[assignment]


@dataclasses.dataclass(frozen=True)
class EnvChoice(Choice):
    """`name` is an id for `make_env`, or None for no env."""

    KEY = "id"
    IS_OPEN = True

    @classmethod
    def names(cls) -> list[str]:
        return [*ENVS, GYM, "none"]

    @classmethod
    def parameters(cls, name: str) -> list[inspect.Parameter]:
        return _keywords(load(ENVS[name].make), but="render_mode") if name in ENVS else []

    @classmethod
    def kind_of(cls, name: str | None) -> str:
        return GYM if name and name not in cls.names() else super().kind_of(name)

    @classmethod
    def name_among(cls, choices: list[str | None]) -> int:
        """`env=gym` goes with the latest Gymnasium id."""
        ids = [place for place, name in enumerate(choices) if name != GYM and cls.kind_of(name) == GYM]
        return ids[-1] if ids and choices[-1] == GYM else len(choices) - 1

    @classmethod
    def stored_name(cls, name: str | None) -> str | None:
        return {GYM: REQUIRED, "none": None}.get(name or "none", name)

    @property
    def is_arm(self) -> bool:
        return is_arm(self.name)

    @property
    def batch(self) -> dict[str, Any]:
        """The settings that say how many envs collect. They are no part of any one env."""
        return {name: self.settings[name] for name in _BATCH if self.settings.get(name) is not None}

    @property
    def of_one_env(self) -> dict[str, Any]:
        return {name: value for name, value in self.settings.items() if name not in _BATCH}

    def was_given(self, setting: str) -> bool:
        """Whether the user, their files or their arm's set-up say anything of a setting."""
        return any(origin >= Origin.SETUP for key, origin in self.origins.items() if key.partition(".")[0] == setting)

    def was_named(self, setting: str) -> bool:
        """Whether the user gave it in person. A file may name a device, but only a person can have it used."""
        return self.origin_of(setting) is Origin.USER

    @property
    def spare_cameras(self) -> set[str]:
        """The set-up's, which are left off if the data or the policy has no use for them."""
        cameras = self.settings.get("cameras")
        names = cameras if isinstance(cameras, Mapping) else ()
        return {name for name in names if self.origin_of(f"cameras.{name}") is Origin.SETUP}

    def check_cameras_named(self) -> None:
        if self.is_arm:
            _check_named(self, "env", {"cameras": lerobot_cameras(self.settings.get("cameras"))})


@dataclasses.dataclass(frozen=True)
class TeleopChoice(Choice):
    @classmethod
    def names(cls) -> list[str]:
        return [*TELEOPERATORS, "none"]

    @classmethod
    def parameters(cls, name: str) -> list[inspect.Parameter]:
        return _keywords(load(TELEOPERATORS[name].make), but="drive") if name in TELEOPERATORS else []

    @property
    def is_person(self) -> bool:
        return is_person(self.name)

    def for_env(self) -> dict[str, Any]:
        """As `make_env` takes it."""
        _check_named(self, "teleop", {"lerobot": self.settings.get("lerobot")})
        return self.as_dict()


@dataclasses.dataclass(frozen=True)
class SourceChoice(Choice):
    """With "local", this process takes turns at collecting and learning. With "ray", workers play the episodes."""

    @classmethod
    def names(cls) -> list[str]:
        return ["local", "ray"]

    @classmethod
    def parameters(cls, name: str) -> list[inspect.Parameter]:
        return _keywords(WorkerOptions) if name == "ray" else []

    @property
    def workers(self) -> WorkerOptions | None:
        return WorkerOptions(**self.settings) if self.name == "ray" else None


Sha256 = Annotated[str | None, "required for a URL"]
CacheRoot = Annotated[str | None, "the cache; by default ~/.cache/lerobot_rl"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadOptions(ImportOptions):
    sha256: Sha256 = None

    def for_loading(self) -> dict[str, Any]:
        """The keywords of `load_dataset` and `convert`."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(LoadOptions)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DatasetOptions(LoadOptions):
    path: Annotated[str | None, "a file, folder, glob, URL or Hub id; without one, the bundled demonstrations"] = None
    count: Annotated[int, "how many of the bundled demonstrations"] = 100
    relabel: Annotated[str | None, "a reward classifier's folder, whose rewards replace the recorded ones"] = None
    root: CacheRoot = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpertOptions:
    seed: Annotated[int, "apart from evaluation's default, so that its starts stay unseen"] = 1000
    noise: Annotated[float, "makes the scripted expert poorer: the standard deviation added to each action"] = 0.0
    misjudge: Annotated[float, "and that of its error about the cube's place, in metres, for a whole episode"] = 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScriptedOptions(DatasetOptions, ExpertOptions):
    count: Annotated[int, "episodes that the env's scripted expert records first, unless there is a path"] = 20


@dataclasses.dataclass(frozen=True)
class DatasetChoice(Choice):
    @classmethod
    def names(cls) -> list[str]:
        return ["so101_lift", "scripted", "none"]

    @classmethod
    def parameters(cls, name: str) -> list[inspect.Parameter]:
        keywords = _keywords(ScriptedOptions if name == "scripted" else DatasetOptions)
        return [each for each in keywords if each.name == "path"] if name == "none" else keywords

    @property
    def is_scripted(self) -> bool:
        return self.name == "scripted"

    @property
    def options(self) -> DatasetOptions:
        return ScriptedOptions(**self.settings) if self.is_scripted else DatasetOptions(**self.settings)


def _check_named(choice: Choice, group: str, devices: Mapping[str, Any]) -> None:
    """LeRobot's devices import it and its plug-ins, so their options must be a person's, or of a set-up they named."""
    for key, value in leaves(devices):
        if value and choice.origin_of(key) not in (Origin.SETUP, Origin.USER):
            raise ConfigError(
                "Only a file names this device of LeRobot's, so it is not opened. To use it, give each of its options "
                f"yourself, as in {group}.{key}={value}, or name a set-up that has it with robot=NAME."
            )


def _keywords(kind: Callable[..., Any], but: str = "") -> list[inspect.Parameter]:
    parameters = inspect.signature(kind).parameters.values()
    return [each for each in parameters if each.name != but and each.kind is not each.VAR_POSITIONAL]
