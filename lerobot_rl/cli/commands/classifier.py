"""Train a reward classifier on successful and failed episodes, and try it on some that it has not seen.

lerobot-rl classifier SOURCE [SOURCE …] output_dir=DIR
"""

from collections.abc import Sequence

from lerobot_rl.cli import runs
from lerobot_rl.cli.config.options import compose, split_paths
from lerobot_rl.errors import ConfigError


def run(arguments: Sequence[str]) -> None:
    paths, options = split_paths(arguments)
    config = compose("classifier", options)
    if not paths:
        raise ConfigError("classifier needs recorded episodes: lerobot-rl classifier SOURCE output_dir=DIR.")
    runs.check_new(config)

    from lerobot_rl.data.dataset import load_dataset
    from lerobot_rl.data.options import IMPORT_OPTIONS
    from lerobot_rl.training.reward_training import train_classifier

    importing = {name: config.pop(name) for name in [*IMPORT_OPTIONS, "sha256"] if name in config}
    dataset, folder = load_dataset(paths, **importing), runs.new_folder(config, "classifier")
    del config["output_dir"]
    report = train_classifier(dataset, folder, **config)
    false, missed, early = (len(report[f"{kind}_successes"]) for kind in ("false", "missed", "early"))
    print(f"Of {report['failed_episodes']} held-out failed episodes, {false} ended as successes.")
    print(f"Of {report['successful_episodes']} held-out successful ones, {missed} were missed and {early} ended early.")
    print(f"See {folder / 'mistakes.png'}, and use it with classifier={folder}")
