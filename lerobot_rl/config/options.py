"""Typed options. Each one's type, default and description is written once, in a dataclass or a signature.

An option is known by its dotted key, such as "eval.episodes". A group, such as "agent", chooses one of several kinds,
whose keywords are then its options.
"""

import dataclasses
import enum
import inspect
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple, Self

OBJECT = "<object>"
"""Stands in saved options for what was given as a Python object, and cannot be made again from them."""

REQUIRED = "???"
"""The default of an option that has none, as Hydra writes it."""

CHECKED_TYPES = (bool, int, float, str, bool | None, int | None, float | None, str | None, Sequence[int])
"""Text is converted to these. Any other value is read as YAML, and checked where it is used."""

_PLAIN = int | float | str | tuple | list | None


class Origin(enum.IntEnum):
    """Where a value came from. Later ones win."""

    DEFAULT = enum.auto()
    EXPERIMENT = enum.auto()  # one of ours
    EARLIER_RUN = enum.auto()  # the run that is resumed, or that `init_from` or `checkpoint` names
    SETUP = enum.auto()  # an arm's
    FILE = enum.auto()  # the user's experiment
    USER = enum.auto()  # in person: on the command line, or in a call


class Option(NamedTuple):
    type: Any
    default: Any
    description: str = ""

    @property
    def takes_mapping(self) -> bool:
        return self.type not in CHECKED_TYPES


@dataclasses.dataclass(frozen=True)
class Choice:
    """The kind that is chosen in a group, and its settings.

    Attributes:
        origins: Of `KEY`, and of each setting that is not at its default. An entry of a mapping has its own, as
            "cameras.front", if it was set by itself.
    """

    KEY: ClassVar[str] = "name"
    IS_OPEN: ClassVar[bool] = False  # whether it may be given settings beyond its `parameters`

    name: str | None
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    origins: Mapping[str, Origin] = dataclasses.field(default_factory=dict, compare=False)

    @classmethod
    def names(cls) -> list[str]:
        raise NotImplementedError

    @classmethod
    def parameters(cls, name: str) -> list[inspect.Parameter]:
        raise NotImplementedError

    @classmethod
    def options_of(cls, name: str | None, prefix: str = "") -> dict[str, Option]:
        return {} if name == OBJECT else _options(cls.parameters(name or "none"), prefix)

    @classmethod
    def kind_of(cls, name: str | None) -> str:
        """Which of `names` a name stands for."""
        return name or "none"

    @classmethod
    def name_among(cls, choices: list[str | None]) -> int:
        """Which of the choices that were made, from the first to the last, gives the name."""
        return len(choices) - 1

    @classmethod
    def stored_name(cls, name: str | None) -> str | None:
        return name or "none"

    def origin_of(self, setting: str) -> Origin:
        """That of the setting itself, or else of the nearest mapping that it was given in."""
        while setting and setting not in self.origins:
            setting = setting.rpartition(".")[0]
        return self.origins.get(setting, Origin.DEFAULT)

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        return dataclasses.replace(self, settings={**self.settings, **settings})

    def as_dict(self) -> dict[str, Any]:
        return {self.KEY: self.name, **self.settings}


def groups_of(kind: type) -> dict[str, Choice]:
    """The groups in a dataclass of options, each with its default choice."""
    return {each.name: each.default for each in dataclasses.fields(kind) if isinstance(each.default, Choice)}


def options_of(kind: type, prefix: str = "") -> dict[str, Option]:
    """The options in a dataclass, but for its groups."""
    return _options(inspect.signature(kind).parameters.values(), prefix)


def _options(parameters: Iterable[inspect.Parameter], prefix: str) -> dict[str, Option]:
    """A parameter whose default is an object is no option, since no file could hold its value."""
    options = {}
    for parameter in parameters:
        key = prefix + parameter.name
        kind = parameter.annotation
        description = ""
        if typing.get_origin(kind) is Annotated:
            kind, description, *_ = typing.get_args(kind)
        if isinstance(parameter.default, Choice) or parameter.kind is parameter.VAR_KEYWORD:
            continue
        if parameter.default is parameter.empty:
            options[key] = Option(kind, REQUIRED, description)
        elif dataclasses.is_dataclass(parameter.default):
            options |= options_of(type(parameter.default), f"{key}.")
        elif isinstance(parameter.default, _PLAIN):
            options[key] = Option(kind, parameter.default, description)
    return options


def as_dict(value: Any) -> Any:
    """Options as YAML can hold them. A field that is kept out of `repr` is a secret, and becomes None."""
    if isinstance(value, Choice):
        return as_dict(value.as_dict())
    if dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        return {each.name: as_dict(getattr(value, each.name)) if each.repr else None for each in fields}
    if isinstance(value, Mapping):
        return {".".join(key) if isinstance(key, tuple) else key: as_dict(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(as_dict, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, int | float | str | None):
        return value
    return OBJECT if callable(value) else str(value)


def leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value in nested dicts, with its dotted key."""
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
