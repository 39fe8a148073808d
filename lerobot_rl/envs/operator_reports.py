"""What an env's `info` says of its operator, in the words of gym-hil, LeRobot or HIL-SERL, brought to one form."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lerobot_rl.envs.info import is_set, numbers_in
from lerobot_rl.errors import SchemaError

REPORT = "operator_report"
"""Where a step of `make_env` has the report, whichever keys its `info` has."""
TELLS_SUCCESS = "tells_success"
"""In the report of hardware: whether the step's `success` is anybody's word, or false for want of one."""
REPORTING_NAMES = frozenset({"is_intervention", "teleop_action", "intervene_action", "rerecord_episode"})
"""An `info` without any of these reports nothing."""


def operator_report(info: Mapping[str, Any], action: Any) -> dict[str, Any]:
    """`is_intervention`, `teleop_action` and `rerecord_episode` for a step in which the env was given `action`.

    Each may be in `info` always, or only when it applies. HIL-SERL reports an intervention by `intervene_action` alone,
    so without `is_intervention`, the presence of that key is the report.
    """
    serl = info.get("intervene_action")
    intervened = is_set(info.get("is_intervention", serl is not None))
    reported = info.get("teleop_action", serl)
    if isinstance(action, Mapping | tuple):  # in parts, which are checked as they are joined
        action = reported if intervened and reported is not None else action
    elif reported is not None:
        theirs = numbers_in(reported)
        if theirs is not None and theirs.size == np.size(action):
            action = theirs.reshape(np.shape(action))
        elif intervened:
            raise SchemaError(
                f"The env reports an intervention with the action {reported!r:.200}, but its actions have the shape "
                f"{list(np.shape(action))}. Report the executed action as the env's outermost wrapper takes it."
            )
    return {
        "is_intervention": intervened,
        "teleop_action": action,
        "rerecord_episode": is_set(info.get("rerecord_episode")),
    }
