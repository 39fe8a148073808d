"""The spaces that a run's agent is made for."""

import dataclasses
import logging

import gymnasium
import numpy as np

from lerobot_rl.agents.base import Agent
from lerobot_rl.agents.crop_resize import choose_crop_resize
from lerobot_rl.agents.make import spaces_for
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.envs.make import class_of
from lerobot_rl.errors import ConfigError
from lerobot_rl.media.resize import CropResize
from lerobot_rl.replay.mix import Dataset
from lerobot_rl.robots.data_spec import joint_units
from lerobot_rl.robots.limits import ranges_of
from lerobot_rl.robots.units import JointUnits, check_units
from lerobot_rl.runs.envs import Envs
from lerobot_rl.runs.options import TrainOptions
from lerobot_rl.spec.data_spec import PERCENT, DataSpec, are_grippers

log = logging.getLogger(__name__)


def agents_spaces(options: TrainOptions, env: Spaces | None, dataset: Dataset | None, existing: Agent | None) -> Spaces:
    """The env's or else the dataset's, with the frames as the agent sees them. An `existing` one has chosen that."""
    spaces = spaces_for(env, dataset, CropResize.of(options.resize, options.crop))
    if existing is None:
        return spaces if options.resume else spaces.framed(choose_crop_resize(spaces, spaces.crop_resize))
    was_asked = options.resize or options.crop
    if existing.spaces.schema and was_asked and spaces.crop_resize != existing.spaces.crop_resize:
        raise ConfigError("This agent's frame size is set already. Give resize and crop to make_agent.")
    return spaces if spaces.crop_resize else spaces.framed(existing.spaces.crop_resize)


def spaces_of_absent_hardware(envs: Envs, prior: Dataset | None) -> Spaces:
    """The hardware is the actor's, so a learner goes by the demonstrations, and by the bounds that the class has."""
    if prior is None or not len(prior):
        raise ConfigError("A learner never opens hardware, so it needs demonstrations, as dataset.path=FOLDER.")
    spaces = Spaces.of_dataset(prior)
    kind = class_of(envs.kind)
    units = envs.choice.settings.get("units")
    if envs.choice.is_arm and units:
        return _in_joint_units(spaces, check_units(units))
    if envs.choice.is_arm and "driver" in spaces.data_spec.env and envs.choice.settings.get("limits"):
        low, high = ranges_of(envs.choice.settings["limits"], spaces.data_spec.names["action"]).tolist()
        return dataclasses.replace(spaces, bounds=(low, high))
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
    names = data_spec.names.get("action", [])
    told = joint_units(np.where(are_grippers(names, count), "gripper", "").tolist(), units)
    data_spec = data_spec.completed_by(DataSpec(units=dict.fromkeys(("action", "observation.state"), told)))
    bounds = None
    if ends := data_spec.joint_limits or (units == PERCENT and [[-1.0, 1.0]] * count):
        low, high = JointUnits(units, np.array(ends), names).bounds.tolist()
        bounds = low, high
    return dataclasses.replace(spaces, bounds=bounds, data_spec=data_spec)
