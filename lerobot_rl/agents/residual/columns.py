"""What a frozen base policy sees and proposes at each stored step. It is stored, so no update runs the base."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase

from lerobot_rl.agents.bases import Base, Proposal
from lerobot_rl.agents.tasks import index_of
from lerobot_rl.errors import ConfigError, SchemaError
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.transformed import transformed_keys
from lerobot_rl.spec.episode import ACTION, INTERVENTION, TASK, TASK_INDEX, Key, as_key, key_name
from lerobot_rl.spec.metadata import Task
from lerobot_rl.store.episode_store import EpisodeStore

STEPS_AT_ONCE = 32
_NEVER = 1_000_000  # steps; a column must be finite


class BasePolicySteps(NamedTuple):
    """A batch as a `Corrector` sees it, each part `[N, ...]`."""

    states: torch.Tensor  # the base's features, and the action that it proposes
    differences: torch.Tensor  # of the executed actions from the base's, as a mean over the next `hold` steps
    until_intervention: torch.Tensor  # the steps before an operator next intervenes
    next_states: torch.Tensor  # the states at the batch's "next"


class BasePolicyColumns:
    """Two derived columns, whose key names the base's weights so that no batch can offer them to another's agent.

    The first has `BasePolicySteps` for one step, side by side. The second repeats its last part under "next",
    from where n-step sampling reads it at the right step.
    """

    def __init__(self, policy: Any) -> None:
        self._base = policy.base
        self._corrector = policy.corrector
        self.observed = [as_key(key) for key in policy.in_keys]
        self.hold = int(policy.corrector.hold)
        self._key: Key = (f"clone_{policy.base.digest()}_hold_{self.hold}",)
        self._width = policy.base.feature_size + policy.corrector.size  # of a state
        self._producer = f"residual within {self._corrector.low.tolist()} to {self._corrector.high.tolist()}, v2"
        self._served: dict[Path, ExperienceReplay] = {}

    def serve(self, view: ExperienceReplay) -> None:
        """Have a view keep the columns up to date."""
        changed = [key_name(key) for key in (*self.observed, ACTION) if key in transformed_keys(view)]
        if changed:
            raise ConfigError(f"'residual' runs its clone on the stored steps, so no transform may change {changed}.")
        producer = self._producer
        self._served[view.root] = view
        view.derive(self._key, functools.partial(self._compute, view.store), producer=producer, trust_producer=True)
        view.derive(
            ("next", *self._key),
            lambda episode: episode[self._key][:, -self._width :],
            producer=producer,
            trust_producer=True,
        )

    def delete(self) -> None:
        """From the disk, for each buffer that has been served."""
        for view in self._served.values():
            for key in (("next", *self._key), self._key):
                view.delete_derived(key, producer=self._producer)

    def read(self, batch: TensorDictBase, device: torch.device) -> BasePolicySteps:
        rows = batch.get(self._key, None)
        next_states = batch.get(("next", *self._key), None)
        if rows is None or next_states is None:
            raise SchemaError("This agent needs its clone's proposals in each batch: sample from agent.view(replay).")
        sizes = [self._width, self._corrector.size, 1, self._width]
        states, differences, until_intervention, _ = rows.flatten(0, -2).to(device).split(sizes, 1)
        return BasePolicySteps(states, differences, until_intervention, next_states.flatten(0, -2).to(device))

    def _compute(self, store: EpisodeStore, episode: TensorDictBase) -> torch.Tensor:
        states = self._states(store, episode)
        proposed = states[:, -self._corrector.size :]
        interventions = episode[INTERVENTION].reshape(-1)
        clipped = self._corrector.clipped
        differences = clipped(episode[ACTION].to(proposed)) - clipped(proposed[:-1])
        until_intervention = _until_intervention(interventions)[:, None].to(proposed)
        return torch.cat([states[:-1], _means_ahead(differences, self.hold), until_intervention, states[1:]], 1)

    def _states(self, store: EpisodeStore, episode: TensorDictBase) -> torch.Tensor:
        """At each of an episode's `[T + 1]` observations, the base's features and the action that it would play."""
        features, chunks = self._proposals(episode, _task_of(episode, store))
        ages = _ages(episode[INTERVENTION].reshape(-1)).to(chunks.device)
        places = ages % self._base.chunk
        planned_at = torch.arange(len(ages), device=chunks.device) - places
        return torch.cat([features, chunks[planned_at, places]], 1)

    def _observations(self, episode: TensorDictBase) -> TensorDict:
        observed = {key: torch.cat([episode[key], episode["next", *key][-1:]]) for key in self.observed}
        return TensorDict(observed, [len(episode) + 1])

    def _proposals(self, episode: TensorDictBase, task: Task | None) -> Proposal:
        """For each of an episode's `[T + 1]` observations."""
        observed = self._observations(episode)
        known = self._base.known_tasks
        parts = []
        for times in torch.arange(len(episode) + 1).split(STEPS_AT_ONCE):
            seen = _with_history(times, self._base)
            steps = TensorDict({key: observed[key][seen] for key in self.observed}, [len(times)])
            if task is not None:
                steps.set_non_tensor(TASK, task)
            if known:
                steps[TASK_INDEX] = torch.full_like(times, index_of(task, known))
            parts.append(self._base.propose(steps))
        return Proposal(*map(torch.cat, zip(*parts, strict=True)))


def _task_of(episode: TensorDictBase, store: EpisodeStore) -> Task | None:
    indices = episode.get(TASK_INDEX, None)
    return None if indices is None or indices[0] < 0 else store.tasks[int(indices[0])]


def _with_history(times: torch.Tensor, base: Base) -> torch.Tensor:
    """The times of the observations that the base is given. Before an episode's start, its first one is repeated."""
    if not base.observation_history:
        return times
    return (times[:, None] + torch.arange(1 - base.observation_history, 1)).clamp_min(0)


def _ages(interventions: torch.Tensor) -> torch.Tensor:
    """At each of `[T + 1]` observations, the steps since the policy last started afresh: after an operator's step."""
    times = torch.arange(len(interventions) + 1)
    afresh = torch.cat([torch.tensor([True]), interventions])
    return times - torch.where(afresh, times, 0).cummax(0).values


def _until_intervention(interventions: torch.Tensor) -> torch.Tensor:
    """At each of `[T]` steps, how many steps later the next intervention begins, or `_NEVER`."""
    times = torch.arange(len(interventions))
    begins_next = ~interventions & torch.cat([interventions[1:], torch.tensor([False])])
    last_unaided = torch.where(begins_next, times, _NEVER + len(times)).flip(0).cummin(0).values.flip(0)
    return (last_unaided + 1 - times).clamp_max(_NEVER)


def _means_ahead(values: torch.Tensor, length: int) -> torch.Tensor:
    """Of each of `[T, D]` rows and those after it, up to `length` in all."""
    padded = torch.cat([values, values.new_full((length - 1, values.shape[1]), torch.nan)])
    return padded.unfold(0, length, 1).nanmean(-1)
