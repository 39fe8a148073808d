"""The one resolver: from settings of every origin to typed options, which remember where each value came from."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from lerobot_rl.config.options import OBJECT, REQUIRED, Choice, Option, Origin, groups_of, options_of
from lerobot_rl.errors import ConfigError, check_known, suggestion

Options = TypeVar("Options")

_ELSEWHERE = {"learning_rate": "lr", "gamma": "discount", "utd_ratio": "replay_ratio"}  # other tools' names for ours


@dataclasses.dataclass(frozen=True)
class Setting:
    """One value for one option. With a group's name as the key, the value is the kind that is chosen."""

    key: str
    value: Any
    origin: Origin
    place: str = ""  # the file and the line, to start an error with
    may_add: bool = True  # whether it may be a setting that an open group does not list

    @property
    def name(self) -> str:
        """The key as we would spell it."""
        return self.key

    def read(self, option: Option | None) -> Any:
        """The value for an option, which is None if nothing is known of its type."""
        return os.fspath(self.value) if isinstance(self.value, os.PathLike) else self.value


class Layered(NamedTuple):
    """Each by dotted key."""

    options: dict[str, Option]
    values: dict[str, Any]
    origins: dict[str, Origin]


def resolve(kind: type[Options], settings: Sequence[Setting]) -> Options:
    """`kind` is a dataclass of options, which checks the values."""
    layered = layer(kind, settings)
    for key, value in layered.values.items():
        if value is REQUIRED:
            raise ConfigError(f"{key}= is required.")
    return _build(kind, layered, "")


def layer(kind: type, settings: Sequence[Setting]) -> Layered:
    """Lay settings over the defaults, by their origins. Of two with one origin, the later wins.

    `kind.OF_ANY_KIND` may list settings that a group takes whatever is chosen in it. They have a value only if given.
    """
    settings = sorted(settings, key=lambda setting: setting.origin)
    groups = groups_of(kind)
    layered = Layered(options_of(kind), {}, {})
    layered.values.update({key: option.default for key, option in layered.options.items()})
    layered.options.update(getattr(kind, "OF_ANY_KIND", {}))
    for group, default in groups.items():
        choice = chosen(kind, group, settings)
        own_options = default.options_of(choice.value, f"{group}.")
        layered.options.update(own_options)
        layered.values[f"{group}.{default.KEY}"] = choice.value
        layered.origins[f"{group}.{default.KEY}"] = choice.origin
        layered.values.update({key: option.default for key, option in own_options.items()})

    for setting in settings:
        if not _is_choice(setting, groups) and not _is_for_another_kind(kind, setting, settings, layered):
            with blaming(setting):
                _assign(setting, layered, groups)
    return layered


def chosen(kind: type, group: str, settings: Sequence[Setting]) -> Setting:
    """The name that is in force in a group, with its origin."""
    default = groups_of(kind)[group]
    choices = [Setting(group, default.name, Origin.DEFAULT)]
    choices += [each for each in settings if _is_choice(each, {group: default})]
    choices.sort(key=lambda setting: setting.origin)
    choice = choices[default.name_among([each.value for each in choices])]
    if not default.IS_OPEN and choice.value != OBJECT:
        check_known([choice.value or "none"], default.names(), f"{choice.place}There is no {group}")
    return dataclasses.replace(choice, value=default.stored_name(choice.value))


def last_of(settings: Sequence[Setting], name: str) -> Setting | None:
    """The setting that wins an option."""
    candidates = [each for each in reversed(settings) if each.name == name]
    return max(candidates, key=lambda setting: setting.origin, default=None)


def value_of(kind: type, settings: Sequence[Setting], name: str) -> Any:
    """What the settings say of one option that is in no group. None if they, or the options, lack it."""
    setting = last_of(settings, name)
    option = options_of(kind).get(name)
    if setting is None or option is None:
        return None
    with blaming(setting):
        return setting.read(option)


def settings_in(kind: type, tree: Mapping[str, Any], origin: Origin, prefix: str = "") -> list[Setting]:
    """The settings in nested dicts, as a caller writes them and as a run saves them."""
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    settings = []
    for name, value in tree.items():
        key = f"{prefix}{name}"
        default = defaults.get(name)
        if isinstance(default, Choice):
            settings += _settings_of_group(key, default, value, origin)
        elif dataclasses.is_dataclass(default) and isinstance(value, Mapping):
            settings += settings_in(type(default), value, origin, f"{key}.")
        elif dataclasses.is_dataclass(default):
            raise ConfigError(f"{key} must be a dict of {', '.join(options_of(type(default)))}; not {value!r:.200}.")
        else:
            settings.append(Setting(key, value, origin))
    return settings


@contextlib.contextmanager
def blaming(setting: Setting) -> Iterator[None]:
    """Start an error with the file and the line that caused it."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{setting.place}{error}") from error


def _settings_of_group(group: str, default: Choice, value: Any, origin: Origin) -> list[Setting]:
    if isinstance(value, str | None):
        return [Setting(group, value, origin)]
    if not isinstance(value, Mapping):
        raise ConfigError(f"{group} must be a name, or a dict of '{default.KEY}' and settings; not {value!r:.200}.")
    return [Setting(group if name == default.KEY else f"{group}.{name}", item, origin) for name, item in value.items()]


def _is_choice(setting: Setting, groups: Mapping[str, Choice]) -> bool:
    return any(setting.name in (group, f"{group}.{default.KEY}") for group, default in groups.items())


def _is_for_another_kind(kind: type, setting: Setting, settings: Sequence[Setting], layered: Layered) -> bool:
    """Whether a later layer has chosen another kind in the setting's group, to which the setting does not carry over.

    An earlier run's never do. An experiment's do if the new kind has them too.
    """
    group, _, rest = setting.name.partition(".")
    default = groups_of(kind).get(group)
    if default is None or layered.origins[f"{group}.{default.KEY}"] <= setting.origin:
        return False
    meant_for = chosen(kind, group, [each for each in settings if each.origin <= setting.origin]).value
    if default.kind_of(meant_for) == default.kind_of(layered.values[f"{group}.{default.KEY}"]):
        return False
    if setting.origin is Origin.EARLIER_RUN:
        return True
    name = rest.partition(".")[0]
    was_valid = name in default.options_of(meant_for) or (default.IS_OPEN and setting.may_add)
    return was_valid and f"{group}.{name}" not in layered.options


def _assign(setting: Setting, layered: Layered, groups: Mapping[str, Choice]) -> None:
    options, values, origins = layered
    key = setting.name if setting.name in options else setting.key
    group = groups.get(key.partition(".")[0])
    # Below an option that takes a mapping, such as `keys`, the names are the user's, and may hold dots.
    outer = next((name for name in options if key.startswith(f"{name}.") and options[name].takes_mapping), None)
    if outer:
        entries = values[outer] if isinstance(values[outer], Mapping) else {}
        values[outer] = {**entries, key.removeprefix(f"{outer}."): setting.read(None)}
    elif key in options or (group and group.IS_OPEN and setting.may_add):
        values[key] = setting.read(options.get(key))
        for entry in [name for name in origins if name.startswith(f"{key}.")]:
            del origins[entry]
    else:
        advice = f" To pass it to the env anyway, write +{key}=..." if key.startswith("env.") else ""
        raise ConfigError(f"There is no option '{key}'. {_hint(key, list(values | options))}{advice}")
    origins[key] = setting.origin


def _hint(key: str, known: list[str]) -> str:
    meant = "output_dir" if key.startswith("hydra.") else _ELSEWHERE.get(key.rpartition(".")[2], key)
    near = [name for name in known if name.endswith(f".{meant}") or name.startswith(f"{meant}.")]
    if near and meant not in known:
        meant = min(near, key=len)
    hint = suggestion(meant, known)
    return hint if len(hint) < 200 else "--help lists them."


def _build(kind: type[Options], layered: Layered, prefix: str) -> Options:
    keywords: dict[str, Any] = {}
    for field in dataclasses.fields(kind):  # type: ignore[arg-type]
        key = prefix + field.name
        if isinstance(field.default, Choice):
            settings = _below(layered.values, key)
            name = settings.pop(field.default.KEY)
            keywords[field.name] = type(field.default)(name, settings, _below(layered.origins, key))
        elif dataclasses.is_dataclass(field.default):
            keywords[field.name] = _build(type(field.default), layered, f"{key}.")
        elif key in layered.values:
            keywords[field.name] = layered.values[key]
    return kind(**keywords)


def _below(entries: Mapping[str, Any], group: str) -> dict[str, Any]:
    return {key.removeprefix(f"{group}."): value for key, value in entries.items() if key.startswith(f"{group}.")}
