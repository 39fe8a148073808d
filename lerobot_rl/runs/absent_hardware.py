"""The spaces of a robot that a learner never opens."""

import dataclasses
import logging

import gymnasium
import numpy as np

from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.envs.make import class_of
from lerobot_rl.errors import ConfigError
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.robots.data_spec import joint_units
from lerobot_rl.robots.units import JointUnits, check_units
from lerobot_rl.runs.envs import Envs
from lerobot_rl.spec.data_spec import PERCENT, DataSpec

log = logging.getLogger(__name__)


def spaces_of_absent_hardware(envs: Envs, prior: ExperienceReplay | None) -> Spaces:
    """The hardware is the actor's, so a learner goes by the demonstrations, and by the bounds that the class has."""
    if prior is None or not len(prior):
        raise ConfigError("A learner never opens hardware, so it needs demonstrations, as dataset.path=FOLDER.")
    spaces, kind = Spaces.of_dataset(prior), class_of(envs.kind)
    if envs.kind == "robot" and (units := envs.choice.settings.get("units")):
        return _in_joint_units(spaces, check_units(units))
    space = getattr(kind, "action_space", None)
    bounds = (
        (space.low, space.high) if isinstance(space, gymnasium.spaces.Box) else getattr(kind, "action_bounds", None)
    )
    if bounds is None:
        log.warning("Actions stay within the demonstrations' range. For more, give the env's class an action_space.")
        return spaces
    low, high = (np.broadcast_to(np.ravel(bound), spaces.action.shape).tolist() for bound in bounds)
    return dataclasses.replace(spaces, bounds=(low, high))


def _in_joint_units(spaces: Spaces, units: str) -> Spaces:
    """Degrees end where the arm's calibration says. Without that, actions stay within the demonstrations' range."""
    data_spec, count = spaces.data_spec, spaces.action.shape[0]
    told = joint_units([*[""] * (count - 1), "gripper"], units)
    data_spec = data_spec.completed_by(DataSpec(units=dict.fromkeys(("action", "observation.state"), told)))
    bounds = None
    if ends := data_spec.joint_limits or (units == PERCENT and [[-1.0, 1.0]] * count):
        low, high = JointUnits(units, np.array(ends)).bounds.tolist()
        bounds = low, high
    return dataclasses.replace(spaces, bounds=bounds, data_spec=data_spec)
