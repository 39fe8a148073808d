"""Arguments as people type them, which is more freely than Hydra's grammar allows: unquoted paths, any letter case."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import OmegaConf

from lerobot_rl.errors import ConfigError, spelled

_OPTION = re.compile(r"\+{0,2}[A-Za-z_][\w.-]*=", re.ASCII)


class Argument(NamedTuple):
    key: str
    text: str
    adds: bool = False  # it may be a key that the config lacks, as after a `+`
    origin: str = ""  # the file and line that it comes from, to start an error with
    quoted: bool = False  # in that file
    nested: bool = False  # there, it is a list or a mapping

    @classmethod
    def typed(cls, argument: str) -> "Argument":
        key, _, text = argument.partition("=")
        return cls(key.lstrip("+"), text, key.startswith("+"))

    @property
    def name(self) -> str:
        return spelled(self.key)

    @property
    def word(self) -> str:
        """Without the quotes that Hydra's own grammar wants around a path."""
        quoted = not self.origin and len(self.text) > 1 and self.text[0] == self.text[-1] and self.text[0] in "'\""
        return self.text[1:-1] if quoted else self.text

    def as_text(self) -> str | None:
        """Taken as it was typed. Only in a file is `${…}` an interpolation."""
        if self.text == "null":
            return None
        if self.name.rpartition(".")[2] not in ("token", "task"):
            _check_home(self.word)
        return self.word if self.origin else literal(self.word)

    def as_yaml(self) -> Any:
        text = self.text
        if re.fullmatch(r"[+-]?\d{1,99}", text):  # YAML takes 010 for 8,
            return int(text)
        if re.fullmatch(r"[\d.]+(:[\d.]+)+", text):  # and 1:30 for 90
            return text
        if text.startswith("{") and not self.origin:  # Hydra's users write {a:b}
            text = re.sub(r":(?! )", ": ", text)
        try:
            return OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))["value"]  # type: ignore[call-overload,index]
        except Exception as error:  # YAML's constructors raise whatever their conversions do
            raise ConfigError(f"Cannot read the value of {self.key}: '{text:.200}'.") from error


def split_paths(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The positional paths, and the options."""
    # Unlike `Path.exists`, this does not raise at a long list.
    options = [a for a in arguments if _OPTION.match(a) and not os.path.exists(a)]  # noqa: PTH110
    return [_check_home(argument) for argument in arguments if argument not in options], options


def last_of(arguments: Sequence[Argument], name: str) -> Argument | None:
    return next((argument for argument in reversed(arguments) if argument.name == name), None)


def literal(value: Any) -> Any:
    """A value in which OmegaConf will not look for interpolations."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(literal, value))
    return re.sub(r"(\\*)\$\{", lambda match: 2 * match[1] + r"\${", value) if isinstance(value, str) else value


def _check_home(text: str) -> str:
    try:
        Path(text).expanduser()
    except RuntimeError as error:
        raise ConfigError(f"'{text}' starts with no user's home folder. Write ~/{text[1:]} or ./{text}.") from error
    return text
