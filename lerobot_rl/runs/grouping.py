"""Which of the runs that `compare` is given are one method's seeds on one task, and whether their scores may meet."""

import collections
import dataclasses
import json
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lerobot_rl.config.options import OBJECT
from lerobot_rl.errors import ConfigError, check_known
from lerobot_rl.evaluation.comparison import Rows

log = logging.getLogger(__name__)

ENV = ("env.id", "env.name")  # the second chooses within a suite, such as Meta-World
DATASET = "dataset.path"
SUCCESS_AT, REFERENCES = "eval.success_at", "eval.reference_returns"

# Runs that differ only in these are repeats of one experiment.
_INCIDENTAL = {"seed", "output_dir", "resume", "config_dir", "logger", "link", "device", "compile"}
_INCIDENTAL |= {"checkpoint_every", "log_every", "eval.videos", "eval.num_envs", "eval.parallel"}
_SCORES = ("pc_success", "avg_sum_reward", "normalized_score")
_SHORT_KEYS = {"env": ENV, "dataset": (DATASET,)}


@dataclasses.dataclass
class Entry:
    """A run, or an evaluation that stands for one.

    Attributes:
        options: By dotted key. The env and the protocol are those of its last evaluation.
        ended_at_success: The episodes of that one which the env ended at their first success.
    """

    path: Path
    rows: Rows
    options: dict[str, Any]
    ended_at_success: int = 0
    method: str = ""
    task: str = ""


def grouped(entries: Iterable[Entry], key: Callable[[Entry], Any]) -> dict[Any, list[Entry]]:
    groups = collections.defaultdict(list)
    for entry in entries:
        groups[key(entry)].append(entry)
    return dict(groups)


def name_tasks(entries: list[Entry], given: str | Sequence[str] | None) -> None:
    """By their values of the options in `given`, where they have no name yet."""
    keys = _default_task_keys(entries) if given is None else _checked_task_keys(given, entries)
    folders = [str(entry.options[DATASET]).split("/")[:-1] for entry in entries if entry.options.get(DATASET)]
    shared = "/".join(os.path.commonprefix(folders))  # noqa: RUF071 (of lists, since a path may be relative, or an id)
    for entry in entries:
        words = []
        for key in keys:
            value = entry.options.get(key)
            if value is None:
                continue
            if key == DATASET:
                words.append(str(value).removeprefix(f"{shared}/"))
            else:
                words.append(str(value).rpartition(":")[2] if key in ENV else f"{key}={value}")
        entry.task = entry.task or " ".join(words) or "default"


def _default_task_keys(entries: list[Entry]) -> list[str]:
    """In one env, another dataset is another method. Among several it is another task, if a method has both."""
    if not _differing(entries, ENV):
        return list(ENV)
    alike = grouped(entries, lambda entry: (entry.method or _values(entry, ["agent.name"]), _values(entry, ENV)))
    return [*ENV, DATASET] if any(_differing(each, [DATASET]) for each in alike.values()) else list(ENV)


def _checked_task_keys(given: str | Sequence[str], entries: list[Entry]) -> list[str]:
    names = [given] if isinstance(given, str) else given
    if not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
        raise ConfigError(f"tasks lists the options that tell tasks apart, as in [env,dataset]; not {given!r:.200}.")
    check_known(names, [*_SHORT_KEYS, *_keys(entries)], "For tasks, these runs have no option")
    return [key for name in names for key in _SHORT_KEYS.get(name, [name])]


def name_methods(entries: list[Entry]) -> None:
    """Each is named by the options in which it differs from the others on the same task.

    Only those that split a group further are named, so that agent=sac is not followed by all its settings.
    """
    keys = [key for key in _keys(entries) if key != REFERENCES]
    keys.sort(key=lambda key: not (key == "experiment" or key.endswith((".name", ".id"))))
    for key in _differing(entries, keys):
        for members in grouped(entries, lambda entry: entry.method).values():
            rivals = [members] if key == "agent.name" else grouped(members, lambda entry: entry.task).values()
            if any(_differing(each, [key]) for each in rivals):
                for entry in members:
                    entry.method = f"{entry.method} {key.removesuffix('.name')}={entry.options.get(key)}".strip()
    for entry in entries:
        entry.method = entry.method or str(entry.options["agent.name"])
    for members in grouped(entries, lambda entry: (entry.method, entry.task)).values():
        if OBJECT in members[0].options.values():
            _check_are_seeds(members)


def _check_are_seeds(runs: list[Entry]) -> None:
    """Runs that look alike and share a seed must differ in a Python object, and would be averaged as one method."""
    if len({run.options.get("seed") for run in runs}) < len(runs):
        raise ConfigError(
            f"{', '.join(str(run.path) for run in runs):.300} were given Python objects, which their options do not "
            "tell apart. Name the groups in a dict: compare({'mine': [...], 'baseline': [...]})."
        )
    if len(runs) > 1:
        log.warning("Runs that were given Python objects are taken for one method's seeds. A dict names other groups.")


def check_comparable(entries: list[Entry], metric: str) -> None:
    """Refuse to pool runs that were scored differently, and to put two scales of one task side by side."""
    for seeds in grouped(entries, lambda entry: (entry.method, entry.task)).values():
        for key in _differing(seeds, [*ENV, *_protocol_keys(metric)] if metric in _SCORES else []):
            raise ConfigError(
                f"The runs of {seeds[0].method} were not scored alike: {_listing(seeds, key, 'path')}. "
                "Put them in separate groups, or evaluate them again in one way."
            )
    for rivals in grouped(entries, lambda entry: entry.task).values():
        if metric == "normalized_score" and _differing(rivals, [REFERENCES]):
            raise ConfigError(
                f"These scores are on different scales: {_listing(rivals, REFERENCES, 'path')}. "
                "Give compare the reference_returns to use, or metric=avg_sum_reward."
            )


def notes_on(entries: list[Entry], metric: str, *, by_task: bool) -> list[str]:
    """How the runs were scored, where that is not the default or not the same for all."""
    if metric not in _SCORES:
        return []
    notes = []
    for rivals in grouped(entries, lambda entry: entry.task if by_task else "").values():
        where = f"On {rivals[0].task}, the" if by_task else "The"
        for key in _differing(rivals, [*ENV, *_protocol_keys(metric)]):
            notes.append(f"{where} methods were not scored alike: {_listing(rivals, key, 'method')}.")
        settings = [key for key in _keys(rivals) if key.startswith("env.") and key != "env.num_envs"]
        if not _differing(rivals, ENV) and (keys := _differing(rivals, settings)):
            notes.append(f"{where} runs' envs differ in {', '.join(keys)}.")
    for name, runs in grouped(entries, lambda entry: entry.method).items():
        keys = [key for key in _differing(runs, _keys(runs)) if not key.startswith(("env.", "dataset.", REFERENCES))]
        if by_task and keys:
            notes.append(f"The runs of {name} differ in {', '.join(keys)}.")
    if all(entry.options.get("eval.stochastic") for entry in entries):
        notes.append("Actions were sampled.")
    if metric == "pc_success":
        notes += _notes_on_success(entries)
    return notes


def _notes_on_success(entries: list[Entry]) -> list[str]:
    notes = []
    if all(entry.options.get(SUCCESS_AT) == "last" for entry in entries):
        notes.append("Success is that of an episode's last step.")
    if tasks := dict.fromkeys(entry.task for entry in entries if entry.ended_at_success):
        notes.append(
            f"In {', '.join(tasks)}, episodes ended at their first success, so success_at=last tested no hold."
        )
    return notes


def _protocol_keys(metric: str) -> list[str]:
    keys = ["eval.stochastic", "eval.max_steps", "classifier"]
    return [*keys, SUCCESS_AT] if metric == "pc_success" else keys


def _keys(entries: list[Entry]) -> list[str]:
    keys = dict.fromkeys(key for entry in entries for key in entry.options)
    return [key for key in keys if key not in _INCIDENTAL and key.partition(".")[0] not in _INCIDENTAL]


def _values(entry: Entry, keys: Iterable[str]) -> str:
    return json.dumps([entry.options.get(key) for key in keys])


def _differing(entries: list[Entry], keys: Iterable[str]) -> list[str]:
    first = entries[0].options
    return [key for key in keys if any(entry.options.get(key) != first.get(key) for entry in entries)]


def _listing(entries: list[Entry], key: str, named_by: str) -> str:
    """As in "eval.stochastic is True in sac but False in iql, bc"."""
    by_value: Mapping[str, list[Entry]] = grouped(entries, lambda entry: str(entry.options.get(key)))
    names = {value: dict.fromkeys(str(vars(entry)[named_by]) for entry in each) for value, each in by_value.items()}
    return f"{key} is " + " but ".join(f"{value} in {', '.join(each):.200}" for value, each in names.items())
