"""Entries that the states, checkpoints and caches of earlier releases lack."""

from collections.abc import Callable, Mapping
from typing import Any

from lerobot_rl.migrations.runs import upgrade_agent


def upgrade_checkpoint(record: Mapping[str, Any]) -> dict[str, Any]:
    """`checkpoint.json`. In version 1 every agent was one of ours, which its name builds."""
    agent = upgrade_agent({"name": str(record["agent"]["name"])} | record["agent"])
    return {"builder": agent["name"], **record, "agent": agent}


def upgrade_metrics(state: Mapping[str, Any], write_table: Callable[[Any], None]) -> Mapping[str, Any]:
    """A checkpoint of version 1 holds the metrics' rows itself. They move to the run's table."""
    if "rows" not in state:
        return state
    write_table([{"step": step} | values for step, values in state["rows"].items()])
    return {"last_row": max(state["rows"], default=0), "seconds": state["seconds"]}


def upgrade_sampling(state: Mapping[str, Any], no_edits: str, selection: Callable[[], Any]) -> dict[str, Any]:
    """A buffer's state from before edits and counted epochs. One that names no selection is taken to have ours."""
    upgraded = {"edits": no_edits, **state}
    if "selection" not in state:
        upgraded["selection"] = selection()
    if "remaining" in state["sampler"]:
        upgraded["sampler"] = {"epoch": 0, **state["sampler"]}
    return upgraded


def upgrade_mix(state: Mapping[str, Any]) -> dict[str, Any]:
    """From before tasks."""
    return {"tasks": [], **state}


def has_earlier_rules(stamp: object, stamp_under: Callable[[int], str], rules: int) -> bool:
    """Whether an import's stamp is that of the same files, under a version of the rules before this one."""
    return any(stamp == stamp_under(earlier) for earlier in range(1, rules))
