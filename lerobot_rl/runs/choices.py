"""Options that choose one of several kinds, such as an agent, whose settings are the keywords of that kind."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Self

from lerobot_rl.agents.registry import OBJECT, agent_names, settings_of
from lerobot_rl.collect.ray.options import WorkerOptions
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.envs.registry import OWN_ENVS, TELEOPERATORS, load
from lerobot_rl.errors import ConfigError, check_known

PLAIN = int | float | str | tuple | list | None


@dataclasses.dataclass(frozen=True)
class Choice:
    KEY: ClassVar[str] = "name"
    CLOSED: ClassVar[bool] = True  # whether `parameters` are all that it takes

    name: str | None
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)

    @classmethod
    def names(cls) -> list[str]:
        raise NotImplementedError

    @classmethod
    def parameters(cls, name: str) -> list[inspect.Parameter]:
        raise NotImplementedError

    @classmethod
    def of(cls, value: Any, label: str, default: str | None = None) -> Self:
        """From a name, or from a mapping of the name and settings. Each setting that is left out gets its default."""
        if not isinstance(value, str | Mapping | None):
            raise ConfigError(f"{label} must be a name, or a dict of '{cls.KEY}' and settings; not {value!r:.200}.")
        given = dict(value) if isinstance(value, Mapping) else {cls.KEY: value or "none"}
        name = given.pop(cls.KEY, default) or "none"
        if name == OBJECT:
            return cls(name)
        if cls.CLOSED:
            check_known([name], cls.names(), f"There is no {label}")
        parameters = cls.parameters(name)
        if cls.CLOSED:
            check_known(given, [each.name for each in parameters], f"The {label} '{name}' has no option")
        return cls(name, {each.name: each.default for each in parameters if isinstance(each.default, PLAIN)} | given)

    @classmethod
    def implied(cls, saved: str | None) -> str:
        """The choice that a saved `name` or `id` stands for."""
        return saved or "none"

    @classmethod
    def unused(cls, name: str) -> list[str]:
        """The settings of other kinds, which an experiment may give and this kind ignores."""
        if name != "none" and cls is not DatasetChoice:
            return []
        every = {each.name for other in cls.names() for each in cls.parameters(other)}
        return sorted(every - {each.name for each in cls.parameters(name)})

    def as_dict(self) -> dict[str, Any]:
        return {self.KEY: self.name, **self.settings}


@dataclasses.dataclass(frozen=True)
class AgentChoice(Choice):
    CLOSED = False  # `make_agent` checks them

    names = staticmethod(agent_names)
    parameters = staticmethod(settings_of)  # type: ignore[assignment]


@dataclasses.dataclass(frozen=True)
class EnvChoice(Choice):
    """`name` is an id for `make_env`, or None for no env.

    `named` are the keys that the user gave in person. A file may name a device, but only a person can have it used.
    `given` are those, and the keys in the user's experiment files and in the arm's set-up.
    `spare_cameras` are the set-up's, which are left off if the data or the policy has no use for them.
    """

    KEY = "id"
    CLOSED = False

    named: frozenset[str] = frozenset()
    given: frozenset[str] = frozenset()
    spare_cameras: frozenset[str] = frozenset()

    @classmethod
    def names(cls) -> list[str]:
        return [*OWN_ENVS, "gym", "none"]

    @classmethod
    def parameters(cls, name: str) -> list[inspect.Parameter]:
        return _keywords(load(OWN_ENVS[name].env), but="render_mode") if name in OWN_ENVS else []

    @classmethod
    def of(cls, value: Any, label: str, default: str | None = None) -> Self:
        choice = super().of(value, label, default)
        return cls(None) if choice.name == "none" else choice

    @classmethod
    def implied(cls, saved: str | None) -> str:
        return "gym" if saved and saved not in cls.names() else super().implied(saved)


@dataclasses.dataclass(frozen=True)
class TeleopChoice(Choice):
    @classmethod
    def names(cls) -> list[str]:
        return [*TELEOPERATORS, "none"]

    @classmethod
    def parameters(cls, name: str) -> list[inspect.Parameter]:
        return _keywords(load(TELEOPERATORS[name]), but="drive") if name in TELEOPERATORS else []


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


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadOptions(ImportOptions):
    sha256: Annotated[str | None, "required for a URL"] = None

    def for_loading(self) -> dict[str, Any]:
        """The keywords of `load_dataset` and `convert`."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(LoadOptions)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DatasetOptions(LoadOptions):
    path: Annotated[str | None, "a file, folder, glob, URL or Hub id; without one, the bundled demonstrations"] = None
    count: Annotated[int, "how many of the bundled demonstrations"] = 100
    relabel: Annotated[str | None, "a reward classifier's folder, whose rewards replace the recorded ones"] = None
    root: Annotated[str | None, "the cache; by default ~/.cache/lerobot_rl"] = None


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
    def options(self) -> DatasetOptions:
        return ScriptedOptions(**self.settings) if self.name == "scripted" else DatasetOptions(**self.settings)


def _keywords(kind: Callable[..., Any], but: str = "") -> list[inspect.Parameter]:
    return [each for each in inspect.signature(kind).parameters.values() if each.name != but]
