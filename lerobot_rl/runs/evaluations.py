"""Evaluations as `compare` takes them: a folder of `eval`, an `eval.json`, scores, or a blind trial's folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lerobot_rl import durable
from lerobot_rl.envs.registry import is_arm
from lerobot_rl.errors import ConfigError, StorageError
from lerobot_rl.evaluation.ledger import PLAN, Ledger
from lerobot_rl.evaluation.standings import Standings
from lerobot_rl.evaluation.trials import MARKS, Scores
from lerobot_rl.runs.scorecard import SCORES

Evaluation = Path | Scores

_IN_EVERY_ROW = {"seed", "outcome", "success", "sum_reward", *MARKS}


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
    return Standings(episodes, matched=same_seeds and not on_hardware)


def as_metrics(evaluation: Evaluation) -> dict[str, float]:
    """As the last row of a run's metrics."""
    if isinstance(evaluation, Scores):
        raise ConfigError("Scores are compared with other scores, one under each name, and not with groups of runs.")
    record = _read(evaluation)
    row = {"step": (record.get("checkpoint") or {}).get("step") or 0, "avg_sum_reward": record["avg_sum_reward"]}
    return row | ({"pc_success": record["pc_success"]} if record["counted"] else {})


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
    ids = {name: record["env"].get("id") for name, record in told.items()}
    limits = {name: record["max_steps"] for name, record in told.items() if "max_steps" in record}
    for option, values in (("env", ids), ("eval.max_steps", limits)):
        if len(set(values.values())) > 1:
            listing = " but ".join(f"{value} in {name}" for name, value in values.items())
            raise ConfigError(f"These evaluations had different tasks: {option} is {listing}.")
