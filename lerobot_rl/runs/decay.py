"""In a run, a clone's learning rate decays over `offline_steps`, unless the user has given `decay_steps`.

Runs and checkpoints save the number. Whoever starts from what they saved takes it out, so that it follows a new length.
"""

from collections.abc import Mapping
from typing import Any

SETTING, LENGTH = "decay_steps", "offline_steps"


def follows_length(agent: str | None) -> bool:
    return agent in ("bc", "flow")


def taken_out(agent: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in agent.items() if name != SETTING}


def was_filled_in(options: Mapping[str, Any]) -> bool:
    """Of a run's saved options, by their dotted keys."""
    return LENGTH in options and options.get(f"agent.{SETTING}") == options[LENGTH]
