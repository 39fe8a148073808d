"""A run's folder: claiming it, and its saved options."""

import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from lerobot_rl import durable
from lerobot_rl.cli.config.options import Setting, as_literals, choice_of, compose, leaves, named_groups
from lerobot_rl.errors import ConfigError, StorageError, spelled

_CONFIG = "config.yaml"
SPOOL = "spool"  # an actor's, which may share its learner's folder
# What a resumed run may change: its length, how it is watched, and where it runs.
_CHANGEABLE = {"offline_steps", "online_steps", "log_every", "checkpoint_every", "logger", "device", "compile", "eval"}
_CHANGEABLE |= {"source", "link", "teleop", "fps", "env.port", "classifier"}
_CHANGEABLE |= {"resume", "output_dir", "config_dir", "dataset.path", "dataset.root", "agent.decay_steps"}


def check_new(config: dict[str, Any], advice: str = "") -> None:
    """`output_dir` must be new or empty, so that no run overwrites another."""
    folder = Path(config["output_dir"] or "").expanduser()
    if config["output_dir"] and (
        folder.is_file() or (folder.is_dir() and any(path.name != SPOOL for path in folder.iterdir()))
    ):
        raise ConfigError(
            f"{folder} already holds something, and a run never overwrites. Choose a new output_dir{advice}."
        )


def new_folder(config: dict[str, Any], command: str) -> Path:
    """Create `output_dir`, or else a folder under runs/ that no other run has."""
    stem = f"runs/{time.strftime('%Y-%m-%d_%H-%M-%S')}_{command}"
    for attempt in itertools.count():
        folder = Path(config["output_dir"] or (f"{stem}_{attempt}" if attempt else stem)).expanduser()
        with durable.disk_errors(f"create {folder}"), contextlib.suppress(FileExistsError):
            folder.mkdir(parents=True, exist_ok=bool(config["output_dir"]))
            break
        check_new(config)
    return folder


@contextlib.contextmanager
def claim(config: dict[str, Any], command: str) -> Iterator[Path]:
    """Hold the run's folder against other processes. A new run's options are saved in it."""
    folder = new_folder(config, command)
    with durable.occupy(folder):
        if not config.get("resume"):
            check_new(config)
            save_config(config, folder)
        yield folder


def save_config(config: dict[str, Any], folder: Path) -> None:
    with durable.atomic_path(folder / _CONFIG) as draft:
        draft.write_text(yaml.safe_dump(without_secrets(config), sort_keys=False, allow_unicode=True), encoding="utf-8")


def without_secrets(config: dict[str, Any]) -> dict[str, Any]:
    return config | {"link": config["link"] | {"token": None}} if "link" in config else config


def compose_resumable(command: str, arguments: Sequence[str]) -> dict[str, Any]:
    """With `resume=true`, the run's saved options are the defaults, and the arguments may not contradict them."""
    if not compose(command, [a for a in arguments if spelled(a).startswith("resume=")])["resume"]:
        config = compose(command, arguments)
        check_new(config, ", or continue that run with resume=true")
        return config
    folder = [a for a in arguments if spelled(a).startswith("output_dir=")][-1:]
    interpolated = any("${" in a for a in folder if isinstance(a, Setting))
    where = compose(command, arguments if interpolated else [*folder, "resume=true"])
    if not where["output_dir"]:
        raise ConfigError("resume=true needs the run's folder, as output_dir=DIR.")
    # Options that are newer than the run take their defaults.
    saved = where | _read_config(Path(where["output_dir"]).expanduser() / _CONFIG)
    groups = named_groups(command, arguments)
    fixed = [a for a in groups if choice_of(a)[0] not in _CHANGEABLE]
    config = compose(command, [a for a in arguments if a not in fixed], **as_literals(saved))
    if saved["agent"].get("decay_steps") == config["agent"].get("decay_steps") == saved["offline_steps"]:
        config["agent"]["decay_steps"] = config["offline_steps"]

    before, asked = dict(leaves(saved)), dict(leaves(config))
    for argument in fixed:
        group, name = choice_of(argument)
        if group != "env" or name != "gym":  # whose id is an argument of its own
            key = {"experiment": "experiment", "env": "env.id"}.get(group, f"{group}.name")
            asked[key] = dict(leaves(compose(command, [argument])))[key]
    for key, value in asked.items():
        if value != before.get(key) and not {key, key.partition(".")[0]} & _CHANGEABLE:
            raise ConfigError(f"This run has {key}={before.get(key)}, and cannot resume with {key}={value}.")
    return config


def _read_config(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ConfigError(f"There is no run to resume in {path.parent}: it has no {_CONFIG}.")
    try:
        with durable.disk_errors(f"read {path}"):
            saved = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise StorageError(f"{path} is damaged: {' '.join(str(error).split())}") from error
    if not isinstance(saved, dict) or not isinstance(saved.get("agent"), dict):
        raise StorageError(f"{path} does not hold the options of a training run.")
    return saved
