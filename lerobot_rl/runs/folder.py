"""A run's folder: claiming it, and the options that are saved in it."""

import contextlib
import dataclasses
import itertools
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from lerobot_rl import durable
from lerobot_rl.agents.registry import is_at_hand, with_former_settings
from lerobot_rl.errors import ConfigError, StorageError
from lerobot_rl.robots.setups import SETUP_OPTIONS, Setup
from lerobot_rl.runs import decay
from lerobot_rl.runs.choices import OBJECT, DatasetChoice
from lerobot_rl.runs.named_robot import with_setup, without_setup
from lerobot_rl.runs.options import RunOptions, TrainOptions, as_dict, choices_in, from_dict

CONFIG = "config.yaml"
DEMONSTRATIONS = "demonstrations"  # scripted ones
SETUP = "setup.yaml"  # the arm's, as it was when the options were saved
SPOOL = "spool"  # an actor's, which may share its learner's folder
_OF_OUR_EXTRAS = ("gymnasium_robotics", "gym_pusht")  # which our own experiments name
_AS_FIRST_RELEASED = {"keep_failures": True, "keep_idle": True, "keep_unjudged": True}  # for a run without these
# What a resumed run may change: its length, how it is watched, and where it runs.
_CHANGEABLE = {"offline_steps", "online_steps", "log_every", "checkpoint_every", "logger", "device", "compile", "eval"}
_CHANGEABLE |= {"source", "link", "teleop", "fps", "frames", "env.port", "robot", "classifier", "task"}
_CHANGEABLE |= {"console", "console_host", "console_port", "countdown"}
_CHANGEABLE |= {"resume", "output_dir", "config_dir", "dataset.path", "dataset.root", "agent.decay_steps"}
_CHANGEABLE |= {"insecure", "reward", "random_warmup"}
_CHANGEABLE |= {f"env.{name}" for name in (*SETUP_OPTIONS, "policy_speed", "any_calibration")}
_CHANGEABLE |= {"init_from"}  # since its weights come from its own checkpoint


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
def claim(options: RunOptions, command: str, *, resume: bool = False) -> Iterator[Path]:
    """Hold the run's folder against other processes. A new run's options are saved in it."""
    folder = new_folder(options.output_dir, command)
    with durable.occupy(folder):
        if not resume:
            check_new(options.output_dir)
            save_options(options, folder)
        yield folder


def save_options(options: RunOptions, folder: Path) -> None:
    with durable.atomic_path(folder / CONFIG) as draft:
        draft.write_text(yaml.safe_dump(as_dict(options), sort_keys=False, allow_unicode=True), encoding="utf-8")
    if options.robot:
        dataclasses.replace(Setup.load(options.robot), path=folder / SETUP).save()


def read_options(folder: Path) -> dict[str, Any]:
    """A training run's options as they were saved. Reading them imports nothing."""
    path = folder / CONFIG
    try:
        with durable.disk_errors(f"read {path}"):
            saved = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise StorageError(f"{path} is damaged: {' '.join(str(error).split())}") from error
    if not (isinstance(saved, dict) and all(isinstance(saved.get(part), dict) for part in ("agent", "env", "dataset"))):
        raise StorageError(f"{path} does not hold the options of a training run.")
    return saved


def defaults_for_resuming(
    output_dir: durable.PathLike | None, chosen: Mapping[str, str], *, names_robot: bool
) -> dict[str, Any]:
    """The run's saved options, without the groups in which the user has now `chosen` another kind.

    An arm's set-up is read afresh: by the caller if the user `names_robot`, and else here.
    """
    saved = _resumable_options(output_dir, chosen.get("agent"))
    if saved.get("robot") and (copy := Path(str(output_dir)).expanduser() / SETUP).is_file():
        saved["env"] = without_setup(saved["env"], Setup.load(copy))
    if saved.get("robot") and not names_robot:
        saved = with_setup(saved, Setup.load(saved["robot"]), None, resuming=True)
    before = choices_in(TrainOptions, saved)
    return {name: value for name, value in saved.items() if name not in chosen or chosen[name] == before.get(name)}


def _resumable_options(output_dir: durable.PathLike | None, agent: str | None) -> dict[str, Any]:
    """`agent` is the name that the user gave for the run's agent this time, if any."""
    if not output_dir:
        raise ConfigError("resume=true needs the run's folder, as output_dir=DIR.")
    if not ((folder := Path(output_dir).expanduser()) / CONFIG).is_file():
        raise ConfigError(f"There is no run to resume in {folder}: it has no {CONFIG}.")
    saved = read_options(folder)
    name = str(saved["agent"].get("name"))
    if name not in (agent, OBJECT) and not is_at_hand(name):
        advice = f"If you trust it, pass agent={name}." if ":" in name else "Register it, and resume from Python."
        raise ConfigError(f"This run has the agent '{name}', and a run's folder never imports one by itself. {advice}")
    if decay.follows_length(name) and decay.was_filled_in(dict(leaves(saved))):
        saved["agent"] = decay.taken_out(saved["agent"])
    saved["agent"] = with_former_settings(saved["agent"])
    saved = _AS_FIRST_RELEASED | saved
    if (dataset := saved["dataset"].get("name")) in DatasetChoice.names():
        for setting in DatasetChoice.unused(dataset):
            saved["dataset"].pop(setting, None)
    return saved


def check_startable(options: TrainOptions) -> None:
    """A new run needs a new folder, and a resumed one may not contradict its saved options."""
    if not options.resume:
        check_new(options.output_dir, ", or continue that run with resume=true")
        return
    saved = _resumable_options(options.output_dir, options.agent.name)
    before, asked = (dict(leaves(as_dict(each))) for each in (from_dict(TrainOptions, saved), options))
    for key in ["experiment", *asked, *before]:
        if before.get(key) != asked.get(key) and not _is_changeable(key, options):
            raise ConfigError(f"This run has {key}={before.get(key)}, and cannot resume with {key}={asked.get(key)}.")


def _is_changeable(key: str, options: TrainOptions) -> bool:
    parts = key.split(".")
    if parts[0] == "env" and options.env.name != "robot":  # a simulator's cameras are what it observes
        return key == "env.port"
    return bool({parts[0], ".".join(parts[:2])} & _CHANGEABLE)


def check_imports_nothing(env: Mapping[str, Any]) -> None:
    """Of an env that only a run's files name. Gymnasium imports the module in an id such as "package:Task-v0"."""
    name = str(env.get("id") or "")
    module = name.rpartition(":")[0]
    if module and module not in (*sys.modules, *_OF_OUR_EXTRAS):
        raise ConfigError(
            f"Making the saved env would import a module, which no file can ask for. If you trust it, pass "
            f"env.id={name}; in Python, give that as the env."
        )


def leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
