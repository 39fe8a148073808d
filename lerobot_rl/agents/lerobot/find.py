"""From the path that a user names to what must be known of a LeRobot policy before it is loaded."""

from pathlib import Path
from typing import Any, NamedTuple

from lerobot_rl.agents.lerobot import files, served
from lerobot_rl.agents.lerobot.source import is_policy_file, source_at
from lerobot_rl.agents.spaces import Spaces


class Found(NamedTuple):
    path: Path
    settings: dict[str, Any]  # of the agent "lerobot"
    spaces: Spaces


def find_policy(given: Path) -> Found | None:
    """None unless it is a LeRobot checkpoint or a policy file. A server is asked what it serves, and no more."""
    path = given.absolute() if is_policy_file(given) else files.policy_folder(given)
    if path is None:
        return None
    source = source_at(path)
    if source.path:
        files.check_only_data(source.path)
        spaces = files.spaces_of(files.features_of(source.path, source.cameras))
        identity = files.weights_digest(source.path)
    else:
        spaces, identity = served.describe(source)
    return Found(path, {"path": str(path), "identity": identity, "stores_proposals": True}, spaces)
