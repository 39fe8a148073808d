"""`compare`: from folders to methods, tasks and one metric."""

import dataclasses
import glob
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lerobot_rl import durable
from lerobot_rl.errors import ConfigError, check_known, suggestion
from lerobot_rl.evaluation.comparison import Comparison, Seeds, TaskComparison
from lerobot_rl.evaluation.protocol import checked_references, normalized_score
from lerobot_rl.evaluation.standings import Standings
from lerobot_rl.evaluation.trials import Scores
from lerobot_rl.runs import evaluations, grouping
from lerobot_rl.runs.folder import CONFIG
from lerobot_rl.runs.grouping import REFERENCES, Entry, grouped
from lerobot_rl.training.validation import VALIDATION_LOSS

log = logging.getLogger(__name__)

Runs = durable.PathLike | Iterable[durable.PathLike]


def compare(
    runs: Mapping[str, Runs | Scores | Mapping[str, Runs]] | Runs,
    *,
    metric: str | None = None,
    plot: durable.PathLike | None = None,
    tasks: str | Sequence[str] | None = None,
    reference_returns: Mapping[str, Sequence[float]] | Sequence[float] | None = None,
) -> Comparison | TaskComparison | Standings:
    """Compare methods by their runs' last scores, on one task or across several.

    Each method gets the interquartile mean (IQM) of its runs, with a 95% bootstrap interval. If a method has runs on
    several tasks, the table is of tasks by methods, with the IQM and the mean over the tasks that all methods have.
    Each task weighs the same, and runs are resampled within their task (Agarwal et al. 2021). Each interval is
    the percentile interval of 10,000 resamples, and is too narrow with few seeds.

    Runs that were scored differently are never pooled. Where methods were scored differently, the result's `notes` and
    its table say so. A run that lacks the metric is left out with a warning.

    Single evaluations of one task are compared trial by trial instead, as by `eval_policies`.

    Args:
        runs: Folders, globs or `Run`s, which are grouped by their options: those that differ only in their seed go
            together. Or a dict of them by method, or by method and then by task. An evaluation is a folder of `eval`,
            an `eval.json` or the result of `eval_policy`. A blind trial's folder is given alone.
        metric: A column of `metrics.csv`. By default the first that the runs have of `normalized_score`, `pc_success`,
            `avg_sum_reward` and the held-out loss. Only the first two are aggregated over tasks.
        plot: A PNG file for the curves.
        tasks: The options that tell tasks apart, such as `["env", "dataset"]` or `"env.g"`. By default the env and,
            if there are several envs and a method has several datasets in one, the dataset too.
        reference_returns: A random policy's return and an expert's, to normalise the runs' returns by. For several
            tasks, a dict of such pairs by the task's name or its env's id.

    Returns:
        A dict that prints as a table. For each method it has the `iqm` and its `ci`, the `mean`, and either the
        `runs` and their `values` or, under `tasks`, all of those for each task.

    Example:
        ```python
        env = lr.make_env("so101_lift")
        policies = {"scripted": lr.make_expert("so101_lift"), "random": None}
        print(lr.compare({name: lr.eval_policy(env, policy, 2, max_steps=40) for name, policy in policies.items()}))
        ```
    """
    if plot is not None and Path(plot).suffix.lower() != ".png":
        raise ConfigError(f"plot names the picture to write, which must end in .png, not '{plot}'.")
    found = _by_method_and_task(runs)
    is_named = isinstance(runs, Mapping)
    if tasks is None and reference_returns is None and _are_rival_evaluations(found, is_named):
        if metric not in (None, "pc_success"):
            raise ConfigError("Evaluations are compared by their successes, or else their returns. Leave out metric=.")
        return evaluations.standings({method: members[0] for (method, _), members in found.items()})

    entries = [
        dataclasses.replace(evaluations.entry_of(run), method=method if is_named else "", task=task)
        for (method, task), members in found.items()
        for run in members
    ]
    grouping.name_tasks(entries, tasks)
    if not is_named:
        _name_methods(entries)
    _normalise(entries, reference_returns)
    metric = metric or _default_metric(entries)
    comparison = _summarised(_measured(metric, entries), metric)
    if plot is not None:
        with durable.atomic_path(Path(plot).expanduser()) as draft:
            draft.write_bytes(comparison.png())
    return comparison


def _by_method_and_task(runs: Any) -> dict[tuple[str, str], list[Any]]:
    """A task that the caller has not named is "", and a run that they have not grouped is under its own path."""
    found: dict[tuple[str, str], list[Any]] = {}
    if not isinstance(runs, Mapping):
        return {(str(path), ""): [path] for path in _find(runs)}
    for method, given in runs.items():
        by_task = given if isinstance(given, Mapping) and not isinstance(given, Scores) else {"": given}
        for task, each in by_task.items():
            found[str(method), str(task)] = [each] if isinstance(each, Scores) else _find(each)
    if not found:
        raise ConfigError("There are no runs to compare.")
    return found


def _are_rival_evaluations(found: Mapping[tuple[str, str], list[Any]], is_named: bool) -> bool:
    """Otherwise each evaluation stands for a run."""
    if any(
        task or len(members) > 1 or not evaluations.is_evaluation(members[0]) for (_, task), members in found.items()
    ):
        return False
    return is_named or not evaluations.are_of_runs_on_several_tasks([members[0] for members in found.values()])


def _name_methods(entries: list[Entry]) -> None:
    """Evaluations of checkpoints are grouped as their runs would be, unless they stand beside runs."""
    runs = [entry for entry in entries if not evaluations.is_evaluation(entry.path)]
    if not runs and all("agent.name" in entry.options for entry in entries):
        runs = entries
    if runs:
        grouping.name_methods(runs)
    if runs is entries:
        evaluations.check_are_of_distinct_runs(entries)
    for entry in entries:
        entry.method = entry.method or str(entry.path)


def _normalise(entries: list[Entry], given: Any) -> None:
    """From each run's returns, so that its whole curve is on the scale of its latest references."""
    if isinstance(given, Mapping):
        check_known(given, {name for entry in entries for name in _names_of_task(entry)}, "There is no task")
    elif given is not None and len({entry.task for entry in entries}) > 1:
        listing = ", ".join(dict.fromkeys(entry.task for entry in entries))
        raise ConfigError(f"Each task needs its own reference_returns, under its name: {listing}.")
    for entry in entries:
        pair = given
        if isinstance(given, Mapping):
            pair = next((given[name] for name in _names_of_task(entry) if name in given), None)
        references = checked_references(entry.options.get(REFERENCES) if pair is None else pair)
        entry.options[REFERENCES] = references
        for row in entry.rows:
            if references and "avg_sum_reward" in row:
                row["normalized_score"] = normalized_score(row["avg_sum_reward"], references)


def _names_of_task(entry: Entry) -> list[str]:
    """The most particular comes first."""
    ids = [entry.options.get(key) for key in reversed(grouping.ENV)]
    return [entry.task, *(str(each).rpartition(":")[2] for each in ids if each)]


def _summarised(entries: list[Entry], metric: str) -> Comparison | TaskComparison:
    grouping.check_comparable(entries, metric)
    methods = grouped(entries, lambda entry: entry.method)
    cells = {name: grouped(members, lambda entry: entry.task) for name, members in methods.items()}
    by_task = any(len(tasks) > 1 for tasks in cells.values())
    notes = grouping.notes_on(entries, metric, by_task=by_task)
    if not by_task:
        return Comparison({name: _seeds(members) for name, members in methods.items()}, metric, notes)
    table = {name: {task: _seeds(members) for task, members in tasks.items()} for name, tasks in cells.items()}
    return TaskComparison(table, metric, notes)


def _seeds(entries: list[Entry]) -> Seeds:
    return {entry.path: entry.rows for entry in entries}


def _find(runs: Runs) -> list[Path]:
    patterns = [runs] if isinstance(runs, str | os.PathLike) else list(runs)
    found = {run.resolve(): run for pattern in patterns for run in _matching(Path(pattern).expanduser())}
    if not found:
        raise ConfigError(
            f"There is no training run or evaluation in {', '.join(map(str, patterns)) or 'an empty list'}."
        )
    return list(found.values())


def _matching(pattern: Path) -> Iterator[Path]:
    """A folder of runs, as `--multirun` makes, stands for those runs."""
    paths = [pattern] if pattern.exists() else sorted(map(Path, glob.glob(str(pattern))))  # noqa: PTH207 (it may be absolute)
    if not paths:
        raise ConfigError(f"Nothing matches {pattern}.")
    for path in paths:
        if evaluations.is_evaluation(path):
            yield path
            continue
        folders = [path] if (path / CONFIG).is_file() else sorted(config.parent for config in path.glob(f"*/{CONFIG}"))
        runs = [folder for folder in folders if (folder / "checkpoints").is_dir() or (folder / "metrics.csv").exists()]
        runs = runs or list(filter(evaluations.is_evaluation, folders))
        if not runs:
            log.warning("%s is left out, as it holds no training run or evaluation.", path)
        yield from runs


def _default_metric(entries: list[Entry]) -> str:
    """Where nothing ever succeeded, the return says more. Runs with no env have only a loss on held-out episodes."""
    scored = [entry for entry in entries if _column(entry, "avg_sum_reward")]
    if not scored and any(_column(entry, VALIDATION_LOSS) for entry in entries):
        return VALIDATION_LOSS
    if scored and all(_column(entry, "normalized_score") for entry in scored):
        return "normalized_score"
    successes = [_column(entry, "pc_success") for entry in scored]
    return "pc_success" if all(successes) and any(map(any, successes)) else "avg_sum_reward"


def _column(entry: Entry, metric: str) -> list[float]:
    return [row[metric] for row in entry.rows if metric in row]


def _measured(metric: str, entries: list[Entry]) -> list[Entry]:
    """With only the rows that have the metric. A run with none, such as one that is still training, is left out."""
    if not any(_column(entry, metric) for entry in entries):
        known = {name for entry in entries for row in entry.rows for name in row} - {"step"}
        advice = f"For metric=: {suggestion(metric, known)}" if known else "Nothing has been logged yet."
        if known and metric == "normalized_score":
            advice = "Give compare the reference_returns: a random policy's and an expert's."
        raise ConfigError(f"No run has '{metric}' in its metrics. {advice}")
    measured = []
    for entry in entries:
        if rows := [row for row in entry.rows if metric in row]:
            measured.append(dataclasses.replace(entry, rows=rows))
        else:
            log.warning("%s is left out, as it has no '%s' in its metrics.", entry.path, metric)
    return measured
