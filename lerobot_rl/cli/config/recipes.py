"""Options of a command that may run a checkpoint, whose env recipe is then the default."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lerobot_rl.cli.config.options import as_literals, compose
from lerobot_rl.errors import ConfigError

if TYPE_CHECKING:
    from lerobot_rl.training.checkpoints import Checkpoint


def compose_with_checkpoint(command: str, arguments: Sequence[str]) -> "tuple[dict[str, Any], Checkpoint | None]":
    path = compose(command, [a for a in arguments if not a.lstrip("+").startswith("env")], env=None)["checkpoint"]
    if path is None:
        return compose(command, arguments), None

    from lerobot_rl.training.checkpoints import Checkpoint

    checkpoint = Checkpoint.find(path)
    recipe = checkpoint.recipe.env or {"id": None}
    config = compose(command, arguments, env=as_literals(recipe))
    if ":" in (name := config["env"]["id"] or "") and not any(a.startswith("env.id=") for a in arguments):
        raise ConfigError(f"Making the checkpoint's env would import a module. If you trust it, pass env.id={name}.")
    return config, checkpoint
