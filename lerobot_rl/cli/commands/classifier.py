"""Train a reward classifier on successful and failed episodes, and try it on some that it has not seen.

lerobot-rl classifier SOURCE [SOURCE …] output_dir=DIR
"""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

from lerobot_rl.cli.config.arguments import split_paths
from lerobot_rl.cli.config.compose import compose
from lerobot_rl.errors import ConfigError
from lerobot_rl.runs.choices import LoadOptions
from lerobot_rl.runs.folder import new_folder
from lerobot_rl.runs.options import RunOptions
from lerobot_rl.training.options import ClassifierOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(LoadOptions, ClassifierOptions):
    seed: int = RunOptions.seed
    device: str = RunOptions.device
    output_dir: Annotated[str | None, "by default a new folder under runs/"] = None


def run(arguments: Sequence[str]) -> None:
    paths, rest = split_paths(arguments)
    options = compose(Options, rest)
    if not paths:
        raise ConfigError("classifier needs recorded episodes: lerobot-rl classifier SOURCE output_dir=DIR.")

    from lerobot_rl.data.dataset import load_dataset
    from lerobot_rl.training.reward_training import train_classifier

    dataset, folder = load_dataset(paths, **options.for_loading()), new_folder(options.output_dir, "classifier")
    settings = {field.name: getattr(options, field.name) for field in dataclasses.fields(ClassifierOptions)}
    report = train_classifier(dataset, folder, seed=options.seed, device=options.device, **settings)
    false, missed, early = (len(report[f"{kind}_successes"]) for kind in ("false", "missed", "early"))
    print(f"Of {report['failed_episodes']} held-out failed episodes, {false} ended as successes.")
    print(f"Of {report['successful_episodes']} held-out successful ones, {missed} were missed and {early} ended early.")
    print(f"See {folder / 'mistakes.png'}, and use it with classifier={folder}")
