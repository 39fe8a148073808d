"""A command's options, without running it."""

import importlib

from lerobot_rl.cli.config.arguments import split_paths
from lerobot_rl.cli.config.compose import compose as compose_typed
from lerobot_rl.config.options import as_dict


def options_class(command):
    return importlib.import_module(f"lerobot_rl.cli.commands.{command}").Options


def compose(command, arguments):
    """As a run saves them."""
    return as_dict(compose_typed(options_class(command), split_paths(arguments)[1]))
