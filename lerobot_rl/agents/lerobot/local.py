"""A LeRobot checkpoint in this process. LeRobot's own code runs it, and normalises for it."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase

from lerobot_rl.agents.contract import Proposal
from lerobot_rl.agents.lerobot import files
from lerobot_rl.agents.lerobot.model import import_lerobot, in_one_line, instructions_of
from lerobot_rl.agents.lerobot.source import PolicySource
from lerobot_rl.agents.settings import LeRobotSettings
from lerobot_rl.errors import StorageError
from lerobot_rl.spec.episode import ACTION

_MEMORIES = ("use_visual_memory", "use_proprioceptive_memory")


class LocalModel:
    """A `Model` that acts through the policy's `select_action`, and so with its own queue, history and ensemble."""

    def __init__(self, source: PolicySource, settings: LeRobotSettings, device: torch.device) -> None:
        folder = source.path
        assert folder
        files.check_only_data(folder)
        if settings.identity and settings.identity != files.weights_digest(folder):
            raise StorageError(f"{folder} has other weights than this run began with. Put those back.")
        features = files.features_of(folder, source.cameras, renamed=settings.stores_proposals)
        self.inputs = {key: name for key, (name, _) in features.items() if key != ACTION}
        self.policy, self._before, self._after = _load(folder, device)
        self.history = _history_of(self.policy.config)
        self._lock = threading.RLock()  # a chunk may still be under way when the next rollout begins

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def check(self) -> None:
        pass

    def reset(self) -> None:
        with self._lock:
            for part in (self.policy, self._before, self._after):
                part.reset()

    @torch.no_grad()
    def select_action(self, steps: TensorDictBase) -> torch.Tensor:
        with self._lock:
            return self._next_action(self._batch_of(steps))

    @torch.no_grad()
    def chunk(self, history: Sequence[TensorDictBase], is_first: bool) -> torch.Tensor:
        """What `select_action` would play. Policies differ in what `predict_action_chunk` takes and returns."""
        *earlier, latest = history
        with self._lock:
            self.reset()
            for steps in earlier:
                with _only_observing(self.policy):
                    self.policy.select_action(self._batch_of(steps))
                self.policy.drop_queued_actions()
            batch = self._batch_of(latest)
            actions = [self._next_action(batch)]
            actions += [self._next_action(batch) for _ in range(self.policy.count_queued_actions())]
        return torch.stack(actions, 1)

    def act_proposal(self, steps: TensorDictBase) -> Proposal:
        """ACT's chunk, with the normalised vectors and what it decodes its first action from."""
        self.reset()  # a chunk that is still queued would keep its own state as the origin of relative actions
        batch, decoded = self._batch_of(steps), []
        with self.policy.model.action_head.register_forward_pre_hook(lambda _, given: decoded.append(given[0][:, 0])):
            chunks = self.policy.predict_action_chunk(batch)[:, : self.policy.config.n_action_steps]
        vectors = [batch[name] for name in self.policy.config.input_features if batch[name].ndim == 2]
        actions = torch.stack([self._after(action) for action in chunks.unbind(1)], 1)
        return Proposal(torch.cat([*vectors, *decoded], 1), actions)

    def typical_action(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        for step in self._after.steps:
            if {"action.mean", "action.std"} <= (statistics := step.state_dict()).keys():
                return statistics["action.mean"], statistics["action.std"]
        return None

    def _next_action(self, batch: dict[str, Any]) -> torch.Tensor:
        output = self.policy.select_action(dict(batch))
        if isinstance(output, Mapping):  # with a prediction beside the action
            output = output["action"]
        return self._after(output).float()

    def _batch_of(self, steps: TensorDictBase) -> dict[str, Any]:
        batch: dict[str, Any] = {"task": instructions_of(steps)}
        for key, name in self.inputs.items():
            batch[name] = steps[key] / 255 if steps[key].dtype == torch.uint8 else steps[key]
        return self._before(batch)


class _Observed(Exception):
    pass


@contextlib.contextmanager
def _only_observing(policy: Any) -> Iterator[None]:
    """End `select_action` once it has put an observation in its history, before the model's costly pass."""

    def leave(*arguments: Any, **keywords: Any) -> None:
        raise _Observed

    policy.predict_action_chunk = leave
    try:
        with contextlib.suppress(_Observed):
            yield
    finally:
        del policy.predict_action_chunk


def _history_of(config: Any) -> int:
    """0 for a policy that plans at every step, or that remembers more than its last few observations."""
    count = config.n_obs_steps
    times = getattr(config, "observation_delta_indices", None)
    remembers = any(getattr(config, name, False) for name in _MEMORIES)
    if times is not None and list(times) not in ([0], list(range(1 - count, 1))):
        remembers = True
    return 0 if remembers or getattr(config, "n_action_steps", None) == 1 else count


def _load(folder: Path, device: torch.device) -> tuple[Any, Any, Any]:
    """The policy, its preprocessor and its postprocessor."""
    needed_by = f"{folder} is a LeRobot checkpoint, which"
    factory = import_lerobot("policies.factory", needed_by)
    processor = import_lerobot("processor", needed_by)
    packages = import_lerobot("utils.import_utils", needed_by)
    try:
        packages.register_third_party_plugins()  # those that are installed, whatever the checkpoint names
        config = factory.PreTrainedConfig.from_pretrained(folder)
        config.device = str(device)
        if hasattr(config, "pretrained_backbone_weights"):  # a pickle to download, which the checkpoint then overwrites
            config.pretrained_backbone_weights = None
        policy = factory.get_policy_class(config.type).from_pretrained(folder, config=config, strict=True)
        on_device = {"device_processor": {"device": str(device)}}
        before, after = factory.make_pre_post_processors(config, folder, preprocessor_overrides=on_device)
        # Or each action of a relative chunk would be added to the latest state, and the arm would run away.
        processor.bind_relative_anchor(policy, before)
        return policy.eval(), before, after
    except Exception as error:  # LeRobot, its config parser and safetensors each have errors of their own
        raise StorageError(f"LeRobot cannot load {folder}: {in_one_line(error)}.") from error
