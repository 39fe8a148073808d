"""TensorBoard and Weights & Biases, through TorchRL's loggers."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchrl.record.loggers import Logger, TensorboardLogger, WandbLogger

from lerobot_rl import durable
from lerobot_rl.errors import ConfigError, import_extra, suggestion

_LOGGERS = ("tensorboard", "wandb")


def check_logger(name: str | None) -> None:
    if name is not None:
        if name not in _LOGGERS:
            raise ConfigError(f"There is no logger '{name}'. {suggestion(str(name), _LOGGERS)}")
        import_extra(name, name)


@contextlib.contextmanager
def open_logger(name: str | None, folder: Path, config: dict[str, Any]) -> Iterator[Logger | None]:
    """A logger whose files go to the run's folder. A resumed run continues the same dashboard."""
    if name is None:
        yield None
    elif name == "tensorboard":
        logger = TensorboardLogger("tensorboard", str(folder))
        with logger.experiment:
            yield logger
    else:
        wandb, identity = import_extra(name, name), folder / "wandb.json"
        known = durable.read_json(identity) if identity.exists() else {}
        try:
            logger = WandbLogger(folder.name, save_dir=folder, id=known.get("id"), log_env_packages=False)
        except wandb.Error as error:
            raise ConfigError(f"Weights & Biases did not start: {error} Or set WANDB_MODE=offline.") from error
        with logger.experiment:
            durable.write_json(identity, {"id": logger.experiment.id})
            logger.log_hparams(config)
            yield logger
