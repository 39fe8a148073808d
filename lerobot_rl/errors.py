"""The errors that a user can cause. The command line prints these without a traceback."""

import difflib
import functools
import importlib
import inspect
import itertools
import math
import numbers
import re
import sys
from collections.abc import Collection, Iterable
from pathlib import Path
from types import ModuleType

TO_GET_REWARDS = "Mark its successes with `edit` and load it again, or reward every last step with final_reward=1."
LONGEST_SPAN = 100_000  # steps that one sample may reach over, as a window, a stack, a chunk or an n-step return


class LeRobotRLError(Exception):
    """Base of every error that comes from input, settings or the machine rather than from a bug.

    Example:
        ```python
        try:
            lr.load_dataset("missing.pkl")
        except lr.LeRobotRLError as error:
            print(error)
        ```
    """


class ConfigError(LeRobotRLError, ValueError):
    """An argument or option is unknown, impossible, or does not fit another one."""


class SchemaError(LeRobotRLError, ValueError):
    """Steps do not have the keys, shapes, dtypes or values that are needed."""


class DatasetError(LeRobotRLError):
    """A dataset cannot be found, read, understood or exported."""


class StorageError(LeRobotRLError):
    """A buffer or checkpoint is damaged, too new, locked, read-only or out of disk."""


class EmptyBufferError(LeRobotRLError):
    """There is nothing to sample yet."""


class TrainingError(LeRobotRLError):
    """Learning has diverged."""


class LinkError(LeRobotRLError):
    """An actor and a learner cannot work together."""


class ClusterError(LeRobotRLError):
    """A Ray cluster cannot be reached, or its workers cannot start or keep running."""


class ConsoleError(LeRobotRLError):
    """The operator's page cannot be served, or cannot do what it was asked."""


class RenderingError(LeRobotRLError):
    """Frames cannot be rendered on this machine or by this env."""


class VideoError(LeRobotRLError):
    """A video cannot be encoded or decoded."""


class RobotError(LeRobotRLError):
    """An arm, a camera or a teleoperator cannot be reached, is not set up, or reports a fault."""


def check_count(name: str, value: object, least: int = 1, *, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, int | numbers.Integral) or int(value) < least:
        raise ConfigError(f"{name} must be a whole number from {least} up, not {value!r}.")
    if int(value) > most:
        raise ConfigError(f"{name} can be at most {most:,}, not {int(value):,}.")
    return int(value)


def check_number(
    name: str, value: object, *, above: float = -math.inf, least: float = -math.inf, most: float = math.inf
) -> float:
    number = float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan
    if not (math.isfinite(number) and above < number and least <= number <= most):
        limits = {"above": above, "at least": least, "at most": most}
        wanted = " and".join(f" {word} {limit:g}" for word, limit in limits.items() if math.isfinite(limit))
        kind = f"a finite number,{wanted}" if wanted else "a finite number"
        raise ConfigError(f"{name} must be {kind}, not {value!r}.")
    return number


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"{name} must be true or false, not {value!r}.")
    return value


@functools.lru_cache(4096)  # each of a dataset's many files has the same keys
def spelled(name: str) -> str:
    """As we write it: "Batch-Size" and "batchSize" are "batch_size"."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\s-]+", "_", name.strip()).lower()


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the known word nearest to a mistyped one, or else lists them all."""
    known = sorted(known)
    if close := difflib.get_close_matches(word, known, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(known)}."


def number_ranges(numbers: Iterable[int], most: int | None = 20) -> str:
    """As in "0–28, 31", up to `most` runs."""
    by_gap = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in run] for _, run in by_gap]
    texts = [f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(texts if most is None or len(texts) <= most else [*texts[:most], "…"])


def check_known(names: Iterable[str], known: Collection[str], lack: str = "There is no option") -> None:
    """Refuse the first of `names` that is not `known`, as in "There is no option 'sed'. Did you mean 'seed'?"."""
    if unknown := [str(name) for name in names if name not in known]:
        raise ConfigError(f"{lack} '{unknown[0]}'. {suggestion(unknown[0], known)}")


def check_keywords(given: Collection[str], parameters: Collection[inspect.Parameter], owner: str, noun: str) -> None:
    """Refuse a keyword that a constructor does not take, or the lack of one that it needs."""
    named = {each.name: each for each in parameters if each.kind is not each.VAR_KEYWORD}
    if len(named) == len(parameters):
        check_known(given, named, f"{owner} has no {noun}")
    if missing := [name for name, each in named.items() if each.default is each.empty and name not in given]:
        raise ConfigError(f"{owner} needs the {noun} '{missing[0]}'.")


def search_working_directory() -> None:
    """Let a module that the user names be found beside them, as `python` would. Installed packages come first."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"This needs {module.partition('.')[0]}: install the '{extra}' extra, lerobot_rl[{extra}]."
        ) from error
