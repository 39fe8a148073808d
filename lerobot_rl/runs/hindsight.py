"""A run's hindsight goals."""

import contextlib

from torchrl.envs import EnvBase

from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.errors import ConfigError, check_known
from lerobot_rl.replay.sampling.hindsight import Hindsight, check_fits
from lerobot_rl.runs.envs import Envs
from lerobot_rl.training.options import HindsightOptions


def prepare_hindsight(
    options: HindsightOptions,
    given: Hindsight | None,
    scored_in: EnvBase | None,
    envs: Envs,
    spaces: Spaces,
    stack: contextlib.ExitStack,
) -> Hindsight | None:
    """The caller's own, or one with the env's reward, or None. Whatever can be refused is refused now."""
    if given is None:
        if not options.share:
            return None
        check_known([options.reward], ["env"], "There is no hindsight.reward")
        if scored_in is None:
            raise ConfigError(
                "Hindsight takes its reward from the env, and this run opens none. "
                "Name a goal env, or give lerobot_rl.train a Hindsight with a reward function."
            )
        env = stack.enter_context(contextlib.closing(envs.make())) if scored_in.ndim else scored_in
        given = Hindsight(env, options.share, strategy=options.strategy)
    check_fits(given, spaces.observations)
    return given
