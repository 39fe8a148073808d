"""What goes around an env: its pace, a learned reward and a teleoperator."""

from typing import Any

from torchrl.envs import EnvBase

from lerobot_rl.cli import scoring
from lerobot_rl.training.reward import RewardClassifier, load_classifier

_WATCHABLE_FPS = 10


def pace_of(config: dict[str, Any]) -> float | None:
    if config["fps"] is not None:
        return config["fps"]
    return config["env"].get("fps") or (None if config["teleop"]["name"] in ("none", "scripted") else _WATCHABLE_FPS)


def load_reward(config: dict[str, Any]) -> RewardClassifier | None:
    device = config["device"] if config["source"]["name"] == "local" else "cpu"  # a worker may have no GPU
    return load_classifier(config["classifier"], device=device) if config["classifier"] else None


def rewarded_by(classifier: RewardClassifier | None) -> dict[str, Any]:
    """Options for `make_env`."""
    return {"wrap": classifier.wrap} if classifier else {}


def open_collecting_env(config: dict[str, Any], classifier: RewardClassifier | None, *, drive: bool = False) -> EnvBase:
    """With `drive`, the teleoperator is in control throughout, rather than taking over from a policy."""
    options = rewarded_by(classifier)
    if config["teleop"]["name"] != "none":
        options["teleop"] = config["teleop"] | {"drive": drive}
    if (fps := pace_of(config)) is not None:
        options["fps"] = fps
    return scoring.open_env(config["env"], **options)
