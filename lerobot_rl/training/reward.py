"""A trained success classifier, as a reward."""

import dataclasses
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from lerobot_rl import durable
from lerobot_rl.agents.base import Agent
from lerobot_rl.agents.crop_resize import framed
from lerobot_rl.agents.policy import frozen_backbone
from lerobot_rl.agents.spaces import FEATURES
from lerobot_rl.envs.traits import data_spec_of
from lerobot_rl.envs.wrappers.learned_reward import LearnedReward
from lerobot_rl.errors import StorageError, check_count, check_number
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.spec.data_spec import DataSpec
from lerobot_rl.spec.episode import REWARD, SUCCESS, TERMINATED
from lerobot_rl.training.checkpoints import Checkpoint

FORMAT = "lerobot_rl reward classifier"
VERSION = 1
RECORD = "classifier.json"


@dataclasses.dataclass(frozen=True)
class RewardClassifier:
    """Success is `frames` frames in a row whose log odds are above `threshold`."""

    _agent: Agent = dataclasses.field(repr=False)
    _weights: str = dataclasses.field(repr=False)  # their SHA-256
    threshold: float
    frames: int

    def wrap(self, env: gymnasium.Env) -> gymnasium.Env:
        """For `make_env(..., wrap=classifier.wrap)`.

        Args:
            env: A Gymnasium env with the cameras that it was trained on.

        Example:
            ```python
            def judged_env(folder):
                classifier = lr.load_classifier(folder)
                return lr.make_env("so101_lift", cameras=True, wrap=lambda env: classifier.wrap(env))
            ```
        """
        seen = DataSpec(cameras=self._agent.spaces.data_spec.cameras)
        seen.check_fits(data_spec_of(env), ("the reward classifier", "the env"), "Crop as its frames were cropped.")
        return LearnedReward(env, self._judge, self.frames)

    def relabel(self, replay: ExperienceReplay) -> None:
        """Have a buffer serve this classifier's reward and success as derived columns. What was recorded stays.

        Args:
            replay: A buffer or a dataset with the cameras that it was trained on.

        Example:
            ```python
            import numpy as np

            frames = np.zeros((80, 32, 32, 3), np.uint8)  # eight episodes; the successful ones end brightly
            success = np.arange(80) % 20 == 19
            next_frames = frames + np.uint8(255) * success[:, None, None, None]
            steps = {"observations": {"front": frames}, "next_observations": {"front": next_frames}}
            steps |= {"actions": np.zeros((80, 2)), "success": success}
            judged = lr.load_dataset(steps, episode_length=10)
            lr.train_classifier(judged, "reward", steps=5, frames=1, doubt=0, backbone=None)
            lr.load_classifier("reward").relabel(judged)
            print(judged[:10]["next", "reward"])
            ```
        """
        producer = f"classifier {self._weights}, {self.frames} frames above {self.threshold!r}, v1"
        replay.derive(REWARD, lambda episode: self._successes(episode).float(), producer=producer, trust_producer=True)
        replay.derive(SUCCESS, self._successes, producer=producer, trust_producer=True)

    def share_backbone(self, agent: Agent) -> None:
        """If an agent has the same frozen backbone, each frame then goes through it once for both."""
        ours, theirs = frozen_backbone(self._agent.policy), frozen_backbone(agent.policy)
        if ours and theirs and ours.digest == theirs.digest:
            _network(self._agent).perception.frozen = theirs

    def _judge(self, frames: dict[str, np.ndarray]) -> bool:
        return bool(
            _network(self._agent)(framed(self._agent.spaces, TensorDict({"observation": frames}, [1]))) > self.threshold
        )

    def _successes(self, episode: TensorDictBase) -> torch.Tensor:
        return (confidence(self._agent, episode, self.frames) > self.threshold)[:, None]


def _network(agent: Agent) -> Any:
    return agent.policy.module


def confidence(agent: Agent, episode: TensorDictBase, frames: int) -> torch.Tensor:
    """For each step, the threshold below which `LearnedReward` would call it a success."""
    cameras = episode["next"].select(*agent.spaces.observations, FEATURES, strict=False)
    odds = torch.cat([_network(agent)(framed(agent.spaces, part)) for part in cameras.split(1024)])
    least = torch.nn.functional.pad(odds, (frames - 1, 0), value=-torch.inf).unfold(0, frames, 1).amin(1)
    return torch.where(episode[TERMINATED][:, 0], odds, least)


def load_classifier(path: durable.PathLike, *, device: str | torch.device = "auto") -> RewardClassifier:
    """A trained reward classifier, with `wrap` for `make_env` and `relabel` for a buffer.

    Args:
        path: A folder that `train_classifier` or `lerobot-rl classifier` wrote.
        device: "auto" is CUDA if there is one.

    Example:
        ```python
        import numpy as np

        frames = np.zeros((80, 32, 32, 3), np.uint8)  # eight episodes, of which every other one ends in a bright frame
        success = np.arange(80) % 20 == 19
        next_frames = frames + np.uint8(255) * success[:, None, None, None]
        steps = {"observations": {"front": frames}, "next_observations": {"front": next_frames}}
        judged = lr.load_dataset(steps | {"actions": np.zeros((80, 2)), "success": success}, episode_length=10)
        lr.train_classifier(judged, "reward", steps=5, frames=1, doubt=0, backbone=None)
        lr.load_classifier("reward").relabel(judged)
        ```
    """
    record_path = Path(path).expanduser() / RECORD
    if not record_path.exists():
        raise StorageError(f"{path} is not a finished reward classifier: it has no {RECORD}. Train it again.")
    record = durable.read_json(record_path)
    durable.check_version(record, FORMAT, VERSION, record_path)
    threshold = check_number(f"{record_path}: threshold", record.get("threshold"))
    frames = check_count(f"{record_path}: frames", record.get("frames"))
    checkpoint = Checkpoint.load(path)
    return RewardClassifier(checkpoint.load_agent(device), checkpoint.identity()["sha256"], threshold, frames)
