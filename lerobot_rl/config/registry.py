"""Things that users choose by name. Ours are registered in the same way as a user's."""

import pkgutil
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from lerobot_rl.errors import ConfigError, check_known

Entry = TypeVar("Entry")

Lazy = str | Callable[..., Any]
"""A class or a function; or its place, as "package.module:name", so that listing it imports nothing."""


class Registry(Mapping[str, Entry]):
    """Entries by name, in the order of their registration. A user may replace their own, but none of ours.

    With `importable`, a user may also choose by "package.module:name", so no entry's name may have a colon.
    """

    def __init__(self, noun: str, built_in: Mapping[str, Entry], *, importable: bool = False) -> None:
        self._noun = noun
        self._importable = importable
        self._entries: dict[str, Entry] = {}
        self.built_in: frozenset[str] = frozenset()
        for name, entry in built_in.items():
            self.register(name, entry)
        self.built_in = frozenset(built_in)

    def register(self, name: str, entry: Entry) -> None:
        if not isinstance(name, str) or not name:
            raise ConfigError(f"The name of the {self._noun} must be text, not {name!r}.")
        if self._importable and ":" in name:
            raise ConfigError(f"The name of the {self._noun} must be text without a colon, not {name!r}.")
        if name in self.built_in:
            raise ConfigError(f"'{name}' is one of our own {self._noun}s. Choose another name.")
        self._entries.pop(name, None)
        self._entries[name] = entry

    def find(self, name: str) -> Entry:
        """For a name that a user gave."""
        check_known([name], self, f"There is no {self._noun}")
        return self._entries[name]

    def __getitem__(self, name: str) -> Entry:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def load(lazy: Lazy) -> Any:
    return pkgutil.resolve_name(lazy) if isinstance(lazy, str) else lazy
