"""Evaluations as `compare` takes them: a folder of `eval`, an `eval.json`, scores, or a blind trial's folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lerobot_rl import durable
from lerobot_rl.config.options import leaves
from lerobot_rl.envs.registry import is_arm
from lerobot_rl.errors import ConfigError, StorageError
from lerobot_rl.evaluation.ledger import PLAN, Ledger
from lerobot_rl.evaluation.protocol import ANY, EvalProtocol
from lerobot_rl.evaluation.standings import Standings
from lerobot_rl.evaluation.trials import ENDED_AT_SUCCESS, MARKS, Scores, protocol_notes
from lerobot_rl.runs.folder import CONFIG, read_options
from lerobot_rl.runs.grouping import Entry, grouped
from lerobot_rl.runs.scorecard import SCORES
from lerobot_rl.training.metrics import read_metrics

Evaluation = Path | Scores

_IN_EVERY_ROW = {"seed", "outcome", "success", "sum_reward", *MARKS}
_DEFAULT_SCORING = {"max_steps": None, **vars(EvalProtocol())}


def is_evaluation(given: Evaluation) -> bool:
    """A training run's folder has scores too, but stands for the run."""
    if isinstance(given, Scores) or (given / PLAN).is_file():
        return True
    if given.is_file():
        return given.suffix == ".json" and given.name.startswith("eval")
    return (given / SCORES).is_file() and not ((given / "checkpoints").exists() or (given / "metrics.csv").exists())


def standings(evaluations: Mapping[str, Evaluation]) -> Standings:
    """Separate evaluations are paired in the order of their episodes, which is valid even if the starts differ."""
    if len(evaluations) == 1:
        ((name, only),) = evaluations.items()
        if _is_trial(only):
            return Ledger.open(only).standings()  # type: ignore[arg-type]
        raise ConfigError(f"{name} is one evaluation. Name another to compare it with.")
    records = {name: _read(each) for name, each in evaluations.items()}
    _check_same_task(records)
    seeds = [[row["seed"] for row in record["episodes"]] for record in records.values()]
    same_seeds = all(len(set(start)) == 1 for start in zip(*seeds, strict=False))
    # On hardware a person sets the scene, and no seed does.
    on_hardware = any(each.get("on_hardware", is_arm(each.get("env", {}).get("id"))) for each in records.values())
    episodes = {name: record["episodes"] for name, record in records.items()}
    return Standings(episodes, matched=same_seeds and not on_hardware, notes=_notes(records))


def entry_of(given: Evaluation) -> Entry:
    """A training run; or an evaluation, as the last row of a run with the options of its checkpoint's."""
    if isinstance(given, Scores):
        raise ConfigError("Scores are compared with other scores, one under each name, and not with groups of runs.")
    if is_evaluation(given):
        record = _read(given)
        row = {"step": (record.get("checkpoint") or {}).get("step") or 0, "avg_sum_reward": record["avg_sum_reward"]}
        rows = [row | ({"pc_success": record["pc_success"]} if record["counted"] else {})]
        run = _run_of(record)
        options = read_options(run) if run else {}
    else:
        record = _last_evaluation(given)
        rows = read_metrics(given)
        options = read_options(given)
    # A run that was resumed, or evaluated again, may have been scored in another way than its options say.
    scoring = _DEFAULT_SCORING | options.get("eval", {})
    if record:
        scoring |= {name: record.get(name, default) for name, default in _DEFAULT_SCORING.items()}
        options |= {name: record[name] for name in ("env", "classifier") if name in record}
    return Entry(given, rows, dict(leaves(options | {"eval": scoring})), record.get(ENDED_AT_SUCCESS, 0))


def are_of_runs_on_several_tasks(evaluations: list[Path]) -> bool:
    if any(map(_is_trial, evaluations)):
        return False
    records = list(map(_read, evaluations))
    return len(set(map(_env_of, records))) > 1 and all(map(_run_of, records))


def check_are_of_distinct_runs(entries: list[Entry]) -> None:
    """Two evaluations of one run are not two seeds."""
    for same in grouped(entries, lambda entry: (entry.method, entry.task, _run_of(_read(entry.path)))).values():
        if len(same) > 1:
            raise ConfigError(f"{same[0].path} and {same[1].path} score the same run on one task. Leave one out.")


def _run_of(record: dict[str, Any]) -> Path | None:
    """The training run that the scored checkpoint lies in, if it is still there."""
    checkpoints = Path((record.get("checkpoint") or {}).get("path", "")).parent
    return checkpoints.parent if checkpoints.name == "checkpoints" and (checkpoints.parent / CONFIG).is_file() else None


def _last_evaluation(run: Path) -> dict[str, Any]:
    record = durable.read_json(run / SCORES) if (run / SCORES).is_file() else {}
    return record if isinstance(record, dict) else {}


def _env_of(record: dict[str, Any]) -> str:
    env = record.get("env", {})
    return " ".join(str(env[key]) for key in ("id", "name") if env.get(key))


def _is_trial(evaluation: Evaluation) -> bool:
    return isinstance(evaluation, Path) and (evaluation / PLAN).is_file()


def _read(evaluation: Evaluation) -> dict[str, Any]:
    if isinstance(evaluation, Scores):
        return evaluation
    if _is_trial(evaluation):
        raise ConfigError(f"{evaluation} is a trial of several policies, and has its own report. Compare it alone.")
    path = evaluation if evaluation.is_file() else evaluation / SCORES
    record = durable.read_json(path)
    is_whole = isinstance(record, dict) and record.keys() >= {"episodes", "counted", "pc_success", "avg_sum_reward"}
    if not (is_whole and all(isinstance(row, dict) and row.keys() >= _IN_EVERY_ROW for row in record["episodes"])):
        raise StorageError(f"{path} does not have each episode's outcome, as `eval` writes them. Evaluate again.")
    return record


def _check_same_task(records: Mapping[str, dict[str, Any]]) -> None:
    told = {name: record for name, record in records.items() if "env" in record}
    compared: dict[str, dict[str, Any]] = {
        "env": {name: _env_of(record) for name, record in told.items()},
        "eval.max_steps": {name: record["max_steps"] for name, record in told.items() if "max_steps" in record},
        "eval.success_at": {name: record.get("success_at", ANY) for name, record in records.items()},
    }
    for option, values in compared.items():
        if len(set(values.values())) > 1:
            raise ConfigError(f"These evaluations had different tasks: {option} is {_listing(values)}.")


def _notes(records: Mapping[str, dict[str, Any]]) -> list[str]:
    """A policy may well be compared with itself when it samples, or under another judge."""
    compared: dict[str, dict[str, Any]] = {
        "eval.stochastic": {name: record.get("stochastic", False) for name, record in records.items()},
        "classifier": {name: record["classifier"] for name, record in records.items() if "classifier" in record},
    }
    shared = {**next(iter(records.values())), "stochastic": all(compared["eval.stochastic"].values())}
    notes = protocol_notes(shared, [row for record in records.values() for row in record["episodes"]])
    for option, values in compared.items():
        if len(set(values.values())) > 1:
            notes.append(f"They were not scored alike: {option} is {_listing(values)}.")
    return notes


def _listing(values: Mapping[str, Any]) -> str:
    return " but ".join(f"{value} in {name}" for name, value in values.items())
