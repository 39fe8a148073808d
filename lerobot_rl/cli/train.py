"""Train a policy on a dataset, then score and film it.

lerobot-rl train
lerobot-rl train dataset.path=FILE env=gym env.id=Hopper-v4 agent=bc seed=0 output_dir=DIR
"""

import contextlib
from collections.abc import Sequence

from lerobot_rl.cli.options import BUNDLED_DATASET, compose
from lerobot_rl.errors import check_count


def run(arguments: Sequence[str]) -> None:
    config = compose("train", arguments)
    for name in ("offline_steps", "batch_size", "log_every", "checkpoint_every"):
        check_count(name, config[name])

    import torch

    from lerobot_rl.agents.registry import make_agent
    from lerobot_rl.cli import scoring
    from lerobot_rl.data.dataset import load_dataset
    from lerobot_rl.training.checkpoints import Checkpoint, Recipe
    from lerobot_rl.training.learner import learn

    torch.manual_seed(scoring.check_seed(config))
    folder = scoring.new_folder(config, "train")
    source, settings = dict(config["dataset"]), dict(config["agent"])
    dataset = load_dataset(source.pop("path") or BUNDLED_DATASET, **source)
    with contextlib.ExitStack() as stack:
        env = stack.enter_context(contextlib.closing(scoring.open_eval_env(config))) if config["env"]["id"] else None
        agent = make_agent(settings.pop("name"), env, dataset, device=config["device"], **settings)

        def evaluate(checkpoint: Checkpoint) -> dict[str, float]:
            # The weights are read back, so the score is that of the file.
            policy = scoring.load_policy(checkpoint, env, config["device"])
            return scoring.score(env, policy, checkpoint, config, folder)

        # Only now that everything has been checked is anything written.
        scoring.save_config(config, folder)
        print(f"Training {config['agent']['name']} on {len(dataset):,} steps in {dataset.num_episodes:,} episodes.")
        checkpoint = learn(
            agent,
            dataset.view(**(agent.sampling | {"batch_size": config["batch_size"]})),
            Recipe(config["agent"], None if env is None else config["env"]),
            folder,
            steps=config["offline_steps"],
            log_every=config["log_every"],
            checkpoint_every=config["checkpoint_every"],
            evaluate=None if env is None else evaluate,
        )
    if env is None:
        print(f"Policy:  {checkpoint.path}")
