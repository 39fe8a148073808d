"""Record episodes into a buffer, committing each as it ends. An existing buffer is continued, with new starts.

lerobot-rl record episodes=20 output_dir=DIR
lerobot-rl record checkpoint=RUN output_dir=DIR
lerobot-rl record teleop=keyboard env=robot env.port=PORT env.cameras.front=/dev/video0 output_dir=DIR
"""

import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path

from lerobot_rl.cli.config.recipes import compose_with_checkpoint
from lerobot_rl.errors import ConfigError, check_count, suggestion

_POLICIES = ("expert", "random")


def run(arguments: Sequence[str]) -> None:
    config, checkpoint = compose_with_checkpoint("record", arguments)
    count = check_count("episodes", config["episodes"])
    if config["policy"] not in _POLICIES:
        raise ConfigError(f"There is no policy '{config['policy']}'. {suggestion(str(config['policy']), _POLICIES)}")

    from lerobot_rl.cli import runs, scoring, workers, wrappers
    from lerobot_rl.collect.demonstrations import ScriptedOperator
    from lerobot_rl.collect.rollout import Policy
    from lerobot_rl.data.formats import is_buffer
    from lerobot_rl.replay.buffer import ExperienceReplay
    from lerobot_rl.replay.disk.layout import UNLIMITED
    from lerobot_rl.signals import StopRequest

    seed = scoring.check_seed(config)
    continuing = config["output_dir"] and is_buffer(Path(config["output_dir"]).expanduser())
    if not continuing:
        runs.check_new(config)
    demonstrating = config["policy"] == "expert" and not checkpoint
    workers.check(config)
    classifier = wrappers.load_reward(config)
    open_env = functools.partial(wrappers.open_collecting_env, config, classifier, drive=demonstrating)
    with contextlib.closing(open_env()) as env, contextlib.ExitStack() as stack:
        policy: Policy | None = None
        if checkpoint:
            policy = scoring.load_policy(checkpoint, env, config["device"])
        elif demonstrating and config["teleop"]["name"] == "none":
            policy = ScriptedOperator(config["env"]["id"], env, noise=config["noise"], misjudge=config["misjudge"])
        record = stack.enter_context(workers.recording(config, env, open_env, policy))
        folder = runs.new_folder(config, "record")
        # A capacity takes the write lock before anything moves.
        capacity = ExperienceReplay(folder).capacity if continuing else UNLIMITED
        with ExperienceReplay(folder, capacity) as replay, StopRequest() as stop:
            successes = record(replay, count, seed, stop)
    print(f"Recorded {len(successes)} episodes, {sum(successes)} of them successful.")
    print(f"{folder} holds {len(replay):,} steps.")
    if stop:
        raise KeyboardInterrupt
