"""Play a recorded episode's actions again, within the same limits as a policy's.

lerobot-rl replay DATASET episode=0 env.port=/dev/ttyACM0
"""

import contextlib
from collections.abc import Sequence

from lerobot_rl.cli.config.options import compose, split_paths
from lerobot_rl.errors import ConfigError, SchemaError, check_count


def run(arguments: Sequence[str]) -> None:
    paths, options = split_paths(arguments)
    config = compose("replay", options)
    number = check_count("episode", config["episode"], least=0)
    if len(paths) != 1:
        raise ConfigError("Name one dataset: lerobot-rl replay DATASET episode=0 env.port=PORT")

    from lerobot_rl.cli import scoring
    from lerobot_rl.collect.rollout import rollout
    from lerobot_rl.data.dataset import load_dataset
    from lerobot_rl.episode import ACTION, STATE
    from lerobot_rl.signals import StopRequest

    dataset = load_dataset(paths[0])
    if number >= dataset.num_episodes:
        raise ConfigError(f"{paths[0]} has {dataset.num_episodes} episodes, numbered from 0, so none is {number}.")
    recorded = dataset.episodes()[number]
    actions = recorded[ACTION]
    with contextlib.closing(scoring.open_env(config["env"])) as env, StopRequest() as stop:
        # Actions in other units, such as LeRobot's degrees, would be clipped to the ends of the joints' ranges.
        if actions.shape[1:] != env.action_spec.shape or (env.action_spec.project(actions) - actions).abs().max() > 0.5:
            raise SchemaError(
                f"{paths[0]}: its actions are {list(actions.shape[1:])} and reach {actions.abs().max():.3g}, "
                f"which does not fit this env's {list(env.action_spec.shape)}. Use the env that recorded it."
            )
        if (fps := dataset.metadata.get("fps")) and fps != env.metadata.get("render_fps", fps):
            raise ConfigError(f"{paths[0]} was recorded at {fps:g} steps a second. Pass env.fps={fps:g}.")
        queue = iter(actions)
        episodes = rollout(env, lambda step: step.set(ACTION, next(queue)), max_steps=len(actions), stop=stop.__bool__)
        for played in episodes:
            print(f"Played {len(played)} of {len(actions)} steps.")
            ours, theirs = played[("next", *STATE)], recorded.get(("next", *STATE), None)
            if theirs is not None and theirs.shape[1:] == ours.shape[1:]:
                gap, entry = (ours - theirs[: len(ours)]).abs().amax(0).max(0)
                print(f"The state was within {gap:.3f} of the recorded one; entry {entry} differed most.")
    if stop:
        raise KeyboardInterrupt
