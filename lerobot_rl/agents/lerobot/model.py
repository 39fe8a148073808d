"""What a LeRobot policy is to us, whether it runs here or on a server."""

import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Protocol

import torch
from tensordict import TensorDictBase

from lerobot_rl.errors import ConfigError
from lerobot_rl.spec.episode import TASK, Key


class Model(Protocol):
    """Actions are in the env's units.

    Attributes:
        inputs: By our key, each observation's name in LeRobot.
        history: How many of the latest steps a chunk is planned from. 0 if it must see every step as it acts.
    """

    inputs: dict[Key, str]
    history: int

    def check(self) -> None:
        """Raise if it can plan no more."""

    def reset(self) -> None:
        """An episode starts."""

    def select_action(self, steps: TensorDictBase) -> torch.Tensor:
        """The `[N, A]` actions for the next step of N episodes."""

    def chunk(self, history: Sequence[TensorDictBase], is_first: bool) -> torch.Tensor:
        """The `[N, chunk, A]` actions from the last of these steps on. Any thread may ask."""

    def typical_action(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        """The mean and the deviation of the actions that it was trained on, if it knows them."""


def import_lerobot(module: str, needed_by: str) -> ModuleType:
    try:
        return importlib.import_module(f"lerobot.{module}")
    except ImportError as error:
        raise ConfigError(f"{needed_by} needs lerobot installed here, on Python 3.12 or later: {error}.") from error


def instructions_of(steps: TensorDictBase) -> list[str]:
    """One for each of `[N]` steps. It is empty where the task is not a sentence."""
    tasks = [step.get_non_tensor(TASK, None) for step in steps.select(TASK, strict=False).unbind(0)]
    return [task if isinstance(task, str) else "" for task in tasks]


def in_one_line(error: Exception) -> str:
    return f"{' '.join(str(error).split()) or type(error).__name__:.400}".removesuffix(".")
