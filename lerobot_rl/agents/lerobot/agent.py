"""A LeRobot checkpoint, such as ACT, as an agent that only acts. LeRobot's own code runs it and normalises for it."""

import importlib
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn

from lerobot_rl.agents.bases import PolicyOnly
from lerobot_rl.agents.contract import Proposal
from lerobot_rl.agents.lerobot import files
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.errors import ConfigError, StorageError
from lerobot_rl.spec.episode import ACTION, TASK


class LeRobotPolicy(nn.Module):
    """Acts through the policy's `select_action`, and so with its own queue, history and temporal ensemble."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        super().__init__()
        files.check_only_data(folder)
        self._inputs = {key: name for key, (name, _) in files.features_of(folder).items() if key != ACTION}
        self.policy, self._before, self._after = _load(folder, device)

    def reset(self) -> None:
        for part in (self.policy, self._before, self._after):
            part.reset()

    @torch.no_grad()
    def forward(self, step: TensorDictBase) -> TensorDictBase:
        actions = self._after(self.policy.eval().select_action(self._batch_of(step.reshape(-1))))
        return step.set(ACTION, actions.reshape(*step.shape, -1).to(step[next(iter(self._inputs))].device))

    def propose(self, steps: TensorDictBase) -> Proposal:
        """The features are the normalised vectors, and what ACT decodes its first action from."""
        config = self.policy.config
        if config.type != "act" or config.temporal_ensemble_coeff is not None:
            raise ConfigError(
                f"This '{config.type}' policy cannot be a base: of LeRobot's, only ACT can, and without a "
                "temporal_ensemble_coeff. eval and record run it as it is."
            )
        self.reset()  # a chunk that is still queued would keep its own state as the origin of relative actions
        batch, decoded = self._batch_of(steps), []
        with self.policy.model.action_head.register_forward_pre_hook(lambda _, given: decoded.append(given[0][:, 0])):
            chunks = self.policy.predict_action_chunk(batch)[:, : config.n_action_steps]
        vectors = [batch[name] for name in self._inputs.values() if batch[name].ndim == 2]
        actions = torch.stack([self._after(action) for action in chunks.unbind(1)], 1)
        return Proposal(torch.cat([*vectors, *decoded], 1), actions)

    def typical_action(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        """The mean and the deviation of the actions that it was trained on."""
        for step in self._after.steps:
            if {"action.mean", "action.std"} <= (statistics := step.state_dict()).keys():
                return statistics["action.mean"], statistics["action.std"]
        return None

    def _batch_of(self, steps: TensorDictBase) -> dict[str, Any]:
        batch: dict[str, Any] = {}
        for key, name in self._inputs.items():
            batch[name] = steps[key] / 255 if steps[key].dtype == torch.uint8 else steps[key]
        task = steps[0].get_non_tensor(TASK, None)
        return self._before(batch | {"task": [task if isinstance(task, str) else ""] * len(steps)})


class LeRobotAgent(PolicyOnly):
    """Its weights are those in `path`."""

    def __init__(self, spaces: Spaces, device: torch.device, *, path: str) -> None:
        super().__init__(LeRobotPolicy(Path(path), device), spaces, device)


def _load(folder: Path, device: torch.device) -> tuple[Any, Any, Any]:
    """The policy, its preprocessor and its postprocessor."""
    try:
        factory = importlib.import_module("lerobot.policies.factory")
    except ImportError as error:
        raise ConfigError(
            f"{folder} is a LeRobot checkpoint, which needs lerobot installed here, on Python 3.12 or later: {error}."
        ) from error
    try:
        config = factory.PreTrainedConfig.from_pretrained(folder)
        config.device = str(device)
        if hasattr(config, "pretrained_backbone_weights"):  # a pickle to download, which the checkpoint then overwrites
            config.pretrained_backbone_weights = None
        policy = factory.get_policy_class(config.type).from_pretrained(folder, config=config, strict=True)
        on_device = {"device_processor": {"device": str(device)}}
        before, after = factory.make_pre_post_processors(config, folder, preprocessor_overrides=on_device)
        # Or each action of a relative chunk would be added to the latest state, and the arm would run away.
        importlib.import_module("lerobot.processor").bind_relative_anchor(policy, before)
        return policy, before, after
    except Exception as error:  # LeRobot, its config parser and safetensors each have errors of their own
        raise StorageError(f"LeRobot cannot load {folder}: {' '.join(str(error).split()):.400}") from error
