"""The defaults of a training run that depend on its data."""

import dataclasses

from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.data_specs import recorded_data_spec
from lerobot_rl.robots.data_spec import ACTION, STATE
from lerobot_rl.runs.choices import AgentChoice, EnvChoice
from lerobot_rl.runs.options import TrainOptions
from lerobot_rl.spec.data_spec import DEGREES, DEGREES_OR_PERCENT, PERCENT, DataSpec, bare_names
from lerobot_rl.training.options import BATCH_SIZE

# A frame costs far more than a draw of noise, so a flow policy takes few frames and several draws for each.
_FRAMES_A_BATCH, _DRAWS_A_FRAME = 32, 4


def without_unfit_default(options: TrainOptions, prior: ExperienceReplay | None) -> TrainOptions:
    """No simulator takes an arm's joint goals. So unless an env was asked for, such data is learned without one."""
    by_joints = prior is not None and recorded_data_spec(prior).env.get("control") == "joints"
    if not by_joints or options.env.given or options.env.name != TrainOptions.env.name or options.online_steps:
        return options
    print("The data is an arm's, so nothing is scored here. `lerobot-rl eval` with robot=NAME does that.", flush=True)
    return dataclasses.replace(options, env=EnvChoice(None))


def suited_to(options: TrainOptions, spaces: Spaces, *, is_new: bool) -> TrainOptions:
    """With a value for each option that was left to the data. The run saves those, so they never change afterwards.

    Unless the agent `is_new`, its weights exist already, and its settings stay as they are.
    """
    if options.agent.name != "flow":
        return dataclasses.replace(options, batch_size=options.batch_size or BATCH_SIZE)
    chosen = {"draws": _DRAWS_A_FRAME if spaces.cameras else 1, "relative": _has_joint_goals(spaces.data_spec)}
    settings = options.agent.settings
    if is_new:
        settings = {**settings, **{name: value for name, value in chosen.items() if settings.get(name) is None}}
    batch_size = options.batch_size or (_FRAMES_A_BATCH if spaces.cameras else BATCH_SIZE)
    return dataclasses.replace(options, agent=AgentChoice("flow", settings), batch_size=batch_size)


def _has_joint_goals(data_spec: DataSpec) -> bool:
    """Whether the actions are goals for the state's first entries, in one of LeRobot's units."""
    names, units = bare_names(data_spec.names.get(ACTION, [])), data_spec.units.get(ACTION, [])
    state_names, state_units = bare_names(data_spec.names.get(STATE, [])), data_spec.units.get(STATE, [])
    alike = names == state_names[: len(names)] and units == state_units[: len(units)]
    return alike and bool(names and {DEGREES, PERCENT, DEGREES_OR_PERCENT} & set(units))
