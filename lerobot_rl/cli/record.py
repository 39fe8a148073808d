"""Record episodes into a buffer, committing each as it ends. An existing buffer is continued, with new starts.

lerobot-rl record episodes=20 output_dir=DIR
lerobot-rl record checkpoint=RUN output_dir=DIR
"""

import contextlib
import itertools
from collections.abc import Sequence
from pathlib import Path

from lerobot_rl.cli.policies import compose_with_checkpoint
from lerobot_rl.errors import ConfigError, check_count, suggestion

_POLICIES = ("expert", "random")


def run(arguments: Sequence[str]) -> None:
    config, checkpoint = compose_with_checkpoint("record", arguments)
    count = check_count("episodes", config["episodes"])
    if config["policy"] not in _POLICIES:
        raise ConfigError(f"There is no policy '{config['policy']}'. {suggestion(str(config['policy']), _POLICIES)}")

    from tqdm.auto import tqdm

    from lerobot_rl import durable
    from lerobot_rl.cli import scoring
    from lerobot_rl.collect.rollout import Policy, episode_seeds, rollout
    from lerobot_rl.data.formats import is_buffer
    from lerobot_rl.envs.registry import make_expert
    from lerobot_rl.episode import SUCCESS
    from lerobot_rl.replay.buffer import ExperienceReplay
    from lerobot_rl.replay.layout import UNLIMITED

    seeds = episode_seeds(scoring.check_seed(config))
    continuing = config["output_dir"] and is_buffer(Path(config["output_dir"]).expanduser())
    folder = Path(config["output_dir"]) if continuing else scoring.new_folder(config, "record")
    with contextlib.closing(scoring.open_env(config["env"])) as env:
        policy: Policy | None
        if checkpoint:
            policy = scoring.load_policy(checkpoint, env, config["device"])
        else:
            policy = make_expert(config["env"]["id"]) if config["policy"] == "expert" else None
        # A capacity takes the write lock before anything moves.
        with ExperienceReplay(folder, ExperienceReplay(folder).capacity if continuing else UNLIMITED) as replay:
            if not continuing and (fps := env.metadata.get("render_fps")):
                durable.write_json(replay.root / "metadata.json", {"fps": fps})
            seed = next(itertools.islice(seeds, replay.storage.store.head.episodes, None))
            successes = 0
            for episode in tqdm(rollout(env, policy, count, seed=seed), "Recording", count, leave=False, disable=None):
                replay.extend(episode)
                successes += bool(episode[SUCCESS].any())
            print(f"Recorded {count} episodes, {successes} of them successful. {folder} holds {len(replay):,} steps.")
