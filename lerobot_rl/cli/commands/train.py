"""Train a policy on a dataset, online, or on one and then the other; then score and film it.

lerobot-rl train
lerobot-rl train dataset.path=FILE env=gym env.id=Hopper-v4 agent=bc seed=0 output_dir=DIR
lerobot-rl train experiment=so101_rlpd output_dir=DIR
lerobot-rl train experiment=mine config_dir=FOLDER
lerobot-rl train agent=my_package:MyAgent online_steps=5000
lerobot-rl train --multirun seed=0,1,2 agent=bc,iql output_dir=DIR
lerobot-rl train output_dir=DIR resume=true

With env.num_envs=N, a batch of envs collects; with env.parallel=true as well, each has a process of its own.
"""

from collections.abc import Sequence
from typing import ClassVar

from lerobot_rl.cli.config.compose import compose
from lerobot_rl.config.options import Option
from lerobot_rl.runs.options import TrainOptions


class Options(TrainOptions):
    OF_ANY_KIND: ClassVar = {"env.num_envs": Option(int | None, None), "env.parallel": Option(bool, False)}


def run(arguments: Sequence[str]) -> None:
    options = compose(Options, arguments)

    from lerobot_rl.runs.training_run import run_training

    run_training(options)
