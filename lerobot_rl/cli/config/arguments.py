"""Arguments as people type them, which is more freely than Hydra's grammar allows: unquoted paths, any letter case."""

import dataclasses
import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lerobot_rl.config.options import CHECKED_TYPES, Option, Origin
from lerobot_rl.config.resolve import Setting
from lerobot_rl.errors import ConfigError, spelled

_OPTION = re.compile(r"\+{0,2}[A-Za-z_][\w.-]*=", re.ASCII)
_WANTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


@dataclasses.dataclass(frozen=True)
class Argument(Setting):
    """A setting whose value is text, from the command line or a file. Its option's type says how it is read."""

    is_quoted: bool = False  # in its file
    is_nested: bool = False  # there, it is a list or a mapping

    @classmethod
    def typed(cls, argument: str) -> "Argument":
        key, _, text = argument.partition("=")
        return cls(key.lstrip("+"), text, Origin.USER, may_add=key.startswith("+"))

    @property
    def name(self) -> str:
        return spelled(self.key)

    @property
    def word(self) -> str:
        """Without the quotes that Hydra's own grammar wants around a path."""
        text = self.value
        has_quotes = self.origin is Origin.USER and len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
        return text[1:-1] if has_quotes else text

    def read(self, option: Option | None) -> Any:
        if option is None:  # nothing says what type it should have, so its quotes do
            return self.value if self.is_quoted else self.as_yaml()
        if self.value == "None":
            raise ConfigError(f"For no value, write {self.name}=null, not None.")
        if option.type not in CHECKED_TYPES:
            return self.as_yaml()
        scalar = next((kind for kind in _WANTED if option.type in (kind, kind | None)), None)
        value = self.as_text() if scalar is str else self.as_yaml()
        if value is None and option.default is None:
            return None
        if scalar is int and isinstance(value, float) and value.is_integer():
            value = self._as_whole_number(value)
        if scalar is str and value is not None:
            return value
        holder = _holder_of(option.type)
        try:
            holder.value = value
            return OmegaConf.to_container(holder, resolve=True)["value"]  # type: ignore[call-overload,index]
        except OmegaConfBaseException as error:
            wanted = _WANTED[scalar] if scalar else "a list, as in [1, 2]"
            raise ConfigError(f"{self.name} must be {wanted}, not '{self.value:.200}'.") from error

    def as_text(self) -> str | None:
        if self.is_nested:
            raise ConfigError(f"{self.name} must be text. Put it in quotes.")
        if self.value == "null":
            return None
        if self.name.rpartition(".")[2] not in ("token", "task"):
            _check_home(self.word)
        return self.word

    def as_yaml(self) -> Any:
        text = self.value
        if re.fullmatch(r"[+-]?\d{1,99}", text):  # YAML takes 010 for 8,
            return int(text)
        if re.fullmatch(r"[\d.]+(:[\d.]+)+", text):  # and 1:30 for 90
            return text
        if text.startswith("{") and self.origin is Origin.USER:  # Hydra's users write {a:b}
            text = re.sub(r":(?! )", ": ", text)
        try:
            return OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))["value"]  # type: ignore[call-overload,index]
        except Exception as error:  # YAML's constructors raise whatever their conversions do
            raise ConfigError(f"Cannot read the value of {self.key}: '{text:.200}'.") from error

    def _as_whole_number(self, number: float) -> int:
        text = self.value
        if re.fullmatch(r"[1-9]\d{0,2}\.000", text):
            thousands = text[:-4]
            raise ConfigError(
                f"{self.name}={text} could mean {thousands} or {thousands}000. Write it without the point."
            )
        return int(number)


def split_paths(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The positional paths, and the options."""
    # Unlike `Path.exists`, this does not raise at a long list.
    options = [a for a in arguments if _OPTION.match(a) and not os.path.exists(a)]  # noqa: PTH110
    return [_check_home(argument) for argument in arguments if argument not in options], options


@functools.cache
def _holder_of(kind: Any) -> DictConfig:
    """A structured config of one `value`, which OmegaConf converts to that type."""
    kind = list[int] if kind == Sequence[int] else kind
    return OmegaConf.structured(dataclasses.make_dataclass("Holder", [("value", kind)]))


def _check_home(text: str) -> str:
    try:
        Path(text).expanduser()
    except RuntimeError as error:
        raise ConfigError(f"'{text}' starts with no user's home folder. Write ~/{text[1:]} or ./{text}.") from error
    return text
