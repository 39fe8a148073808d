"""A run's options and an agent's settings, as earlier releases saved them."""

from collections.abc import Mapping
from typing import Any

# Before these options existed, a run learned from everything.
_FORMER_DEFAULTS = {"keep_failures": True, "keep_idle": True, "keep_unjudged": True}
_WITH_FRAMES = ("bc", "flow", "iql", "sac", "tdmpc2")
_WITH_DECAY = ("bc", "flow")
_ONLY_SCRIPTED = ("seed", "noise", "misjudge")


def upgrade_options(saved: Mapping[str, Any]) -> dict[str, Any]:
    """From a `config.yaml` of version 1, which has no stamp."""
    options = {**_FORMER_DEFAULTS, **saved}
    options["agent"] = upgrade_agent(saved["agent"])
    if saved["agent"].get("name") in _WITH_DECAY:
        options["filled_in"] = filled_in(saved["agent"].get("decay_steps"), saved.get("offline_steps"))
    options["dataset"] = _without_unused(saved["dataset"])
    return options


def filled_in(decay_steps: Any, offline_steps: Any) -> dict[str, Any]:
    """Version 1 did not say whether the learning rate's decay followed the run's length. If they are equal, it did."""
    return {"decay_steps": decay_steps} if decay_steps is not None and decay_steps == offline_steps else {}


def upgrade_agent(saved: Mapping[str, Any]) -> dict[str, Any]:
    """An agent's name and settings. One that was saved without `flatten` gave only RGB images a CNN."""
    agent = dict(saved)
    if isinstance(agent.get("base"), dict):
        agent["base"] = upgrade_agent(agent["base"])
    if agent.get("name") in _WITH_FRAMES:
        agent.setdefault("flatten", True)
    return agent


def _without_unused(dataset: Mapping[str, Any]) -> dict[str, Any]:
    """It could hold what an experiment had said of another kind of dataset."""
    if dataset.get("name") == "none":
        return {"name": "none", "path": dataset.get("path")}
    if dataset.get("name") == "scripted":
        return dict(dataset)
    return {name: value for name, value in dataset.items() if name not in _ONLY_SCRIPTED}
