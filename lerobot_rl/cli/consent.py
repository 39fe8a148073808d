"""A checkpoint or a saved config may name a device, but only the command line can ask for it to be used."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

from lerobot_rl.errors import ConfigError

_typed: contextvars.ContextVar[Sequence[str]] = contextvars.ContextVar("typed", default=())


@contextlib.contextmanager
def given_by(arguments: Sequence[str]) -> Iterator[None]:
    token = _typed.set([argument.lstrip("+").partition("=")[0] for argument in arguments])
    try:
        yield
    finally:
        _typed.reset(token)


def check(recipe: dict[str, Any]) -> None:
    if recipe.get("id") == "robot" and "env.port" not in _typed.get():
        port = recipe.get("port") or "PORT"
        raise ConfigError(f"This would move an arm. To do so, name its port yourself: env.port={port}")
    if recipe.get("teleop") and "env.teleop" not in _typed.get():
        raise ConfigError("The saved env has a teleoperator. Name it yourself, or leave it out with env.teleop=null.")
