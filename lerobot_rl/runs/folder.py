"""A run's folder: claiming it, and the options that are saved in it."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from lerobot_rl import durable
from lerobot_rl.config.options import as_dict
from lerobot_rl.errors import ConfigError, StorageError
from lerobot_rl.migrations.runs import upgrade_options
from lerobot_rl.robots.setups import Setup
from lerobot_rl.runs.options import RunOptions

CONFIG = "config.yaml"
DEMONSTRATIONS = "demonstrations"  # scripted ones
SETUP = "setup.yaml"  # the arm's, as it was when the options were saved
SPOOL = "spool"  # an actor's upload queue, which may share its learner's folder

VERSION = 2  # of CONFIG
FILLED_IN = "filled_in"
"""In CONFIG, the agent's settings that only follow the run's length. A longer run works them out afresh."""


def check_new(output_dir: str | None, advice: str = "") -> None:
    """`output_dir` must be new or empty, so that no run overwrites another."""
    folder = Path(output_dir or "").expanduser()
    if output_dir and (folder.is_file() or any(path.name != SPOOL for path in folder.glob("*"))):
        raise ConfigError(
            f"{folder} already holds something, and a run never overwrites. Choose a new output_dir{advice}."
        )


def new_folder(output_dir: str | None, command: str) -> Path:
    """Create `output_dir`, or else a folder under runs/ that no other run has."""
    stem = f"runs/{time.strftime('%Y-%m-%d_%H-%M-%S')}_{command}"
    for attempt in itertools.count():
        folder = Path(output_dir or (f"{stem}_{attempt}" if attempt else stem)).expanduser()
        with durable.disk_errors(f"create {folder}"), contextlib.suppress(FileExistsError):
            folder.mkdir(parents=True, exist_ok=bool(output_dir))
            break
        check_new(output_dir)
    return folder


@contextlib.contextmanager
def claim(
    options: RunOptions, command: str, *, resume: bool = False, filled_in: Mapping[str, Any] | None = None
) -> Iterator[Path]:
    """Hold the run's folder against other processes. A new run's options are saved in it."""
    folder = new_folder(options.output_dir, command)
    with durable.occupy(folder):
        if not resume:
            check_new(options.output_dir)
            save_options(options, folder, filled_in)
        yield folder


def save_options(options: RunOptions, folder: Path, filled_in: Mapping[str, Any] | None = None) -> None:
    record = {"version": VERSION, **as_dict(options)}
    if filled_in:
        record[FILLED_IN] = as_dict(filled_in)
    with durable.atomic_path(folder / CONFIG) as draft:
        draft.write_text(yaml.safe_dump(record, sort_keys=False, allow_unicode=True), encoding="utf-8")
    if options.robot:
        dataclasses.replace(Setup.load(options.robot), path=folder / SETUP).save()


def read_options(folder: Path, *, filled_in: bool = True) -> dict[str, Any]:
    """A training run's saved options, with or without those that were `FILLED_IN`. Reading them imports nothing."""
    path = folder / CONFIG
    try:
        with durable.disk_errors(f"read {path}"):
            saved = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise StorageError(f"{path} is damaged: {' '.join(str(error).split())}") from error
    version = saved.pop("version", 1) if isinstance(saved, dict) else 1
    check_version(version, path)
    if not (isinstance(saved, dict) and all(isinstance(saved.get(part), dict) for part in ("agent", "env", "dataset"))):
        raise StorageError(f"{path} does not hold the options of a training run.")
    if version == 1:
        saved = upgrade_options(saved)
    following = saved.pop(FILLED_IN, None) or {}
    if not filled_in:
        saved["agent"] = {name: value for name, value in saved["agent"].items() if following.get(name, ...) != value}
    return saved


def check_version(version: object, path: Path) -> None:
    durable.check_version({"format": CONFIG, "version": version}, CONFIG, VERSION, path)
