"""Batches with exact shares from several buffers."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import ReplayBuffer, SliceSampler, TensorDictReplayBuffer

from lerobot_rl.errors import ConfigError, EmptyBufferError, SchemaError, check_count
from lerobot_rl.migrations.states import upgrade_mix
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.replay.data_specs import sampled_data_spec
from lerobot_rl.replay.sampling.gather import MASK, STEPS_TO_NEXT, TRAJECTORY
from lerobot_rl.replay.sampling.offsets import ACTION_CHUNK
from lerobot_rl.replay.statistics import Moments
from lerobot_rl.replay.transformed import sampled_statistics, sampled_values, transformed_keys
from lerobot_rl.spec.episode import TASK_INDEX, Field, Key, as_key, first_difference, is_observation
from lerobot_rl.spec.metadata import Task
from lerobot_rl.store import pool
from lerobot_rl.store.labels.in_force import NO_TASK

# What a member means by leaving a key out. Dropping these from the other members' samples would corrupt the loss.
_IMPLIED: dict[Key, int] = {("priority_weight",): 1, STEPS_TO_NEXT: 1, MASK: True, TASK_INDEX: NO_TASK}


class Mix:
    """Samples several buffers in exact proportions, such as half demonstrations and half online data.

    A batch holds the members' samples in order, with the keys they all have and `member`, the position of each sample's
    buffer. A member with nothing to sample yields its share to the others.

    Args:
        members: Buffers or views with the same observations and actions.
        shares: Their proportions, by default equal. Counts are rounded so that these are exact over time.
        batch_size: The default size of a batch.

    Example:
        ```python
        demos = lr.load_dataset("so101_lift", episodes=range(4), cameras=[])
        mix = lr.Mix([demos.view([0, 1]), demos.view([2, 3])], shares=[0.75, 0.25])
        batch = mix.view(n_step=3).sample(8)
        assert batch["member"].sum() == 2

        training, validation = mix.split(0.5)
        mean = training.statistics()["action", "mean"]
        mix.load_state_dict(mix.state_dict())
        ```
    """

    def __init__(
        self,
        members: Sequence[TensorDictReplayBuffer],
        shares: Sequence[float] | None = None,
        *,
        batch_size: int | None = None,
    ) -> None:
        if not isinstance(members, Sequence) or not all(isinstance(member, ReplayBuffer) for member in members):
            raise ConfigError(f"A Mix takes a list of replay buffers, not {members!r}.")
        if not len(members):
            raise ConfigError("A Mix needs at least one member.")
        self.members = tuple(members)
        self.batch_size = batch_size
        self._tasks: dict[Task, int] = {}
        self.shares = [1.0] * len(members) if shares is None else shares
        _check_data_specs(members)
        for member in members:
            self._positions_of_tasks(member)
        examples = {number: member[:1] for number, member in enumerate(members) if len(member)}
        _check_alike({number: _leaves(example) for number, example in examples.items() if len(example)})

    @property
    def shares(self) -> Sequence[float]:
        """The members' proportions, which add up to 1. They may be assigned at any time."""
        return tuple(self._shares.tolist())

    @shares.setter
    def shares(self, shares: Sequence[float]) -> None:
        try:
            values = np.array([float(share) for share in shares])
        except (TypeError, ValueError):
            values = np.empty(0)
        if len(values) != len(self.members) or not ((values >= 0) & (values < math.inf)).all() or not values.any():
            raise ConfigError(f"shares must be {len(self.members)} numbers from 0 up, not all 0; got {shares!r}.")
        self._shares = values / values.sum()
        if not hasattr(self, "_owed"):
            self._owed = np.zeros(len(shares))

    @property
    def tasks(self) -> list[Task]:
        """The members' tasks, in the order in which they were noticed. A batch's `task_index` points into it."""
        for member in self.members:
            self._positions_of_tasks(member)
        return list(self._tasks)

    @property
    def num_episodes(self) -> int:
        """How many episodes the members have together."""
        return sum(member.num_episodes for member in members_of(self))

    @property
    def has_transforms(self) -> bool:
        return any(member.has_transforms for member in members_of(self))

    def view(self, **options: Any) -> "Mix":
        """A mix of the members' views, in the same shares.

        Args:
            **options: As for `ExperienceReplay.view`. Each member gets a `seed` of its own.
        """
        views = []
        for number, member in enumerate(members_of(self)):
            own = options if options.get("seed") is None else options | {"seed": options["seed"] + number}
            views.append(member.view(**own))
        return Mix(views, self.shares, batch_size=options.get("batch_size", self.batch_size))

    def split(self, validation: float, *, seed: int = 0) -> tuple["Mix", "Mix"]:
        """Training and validation mixes that share no episode.

        A member with too few episodes for both sides has them all on the training side.

        Args:
            validation: The share of each member's episodes to hold out.
            seed: Chooses which.
        """
        sides = []
        for member in members_of(self):
            training, held_out = member.split(validation, seed=seed)
            sides.append((training, held_out) if len(training) else (held_out, training))
        trainings, held_outs = zip(*sides, strict=True)
        return Mix(trainings, self.shares, batch_size=self.batch_size), Mix(held_outs, self.shares)

    def statistics(self, keys: Sequence[str | Key] | None = None) -> TensorDict:
        """As a buffer's, with each member counted by its share.

        Args:
            keys: Limits it to these keys.
        """
        return _mixed_statistics(self, lambda member: member.statistics(keys))

    def __len__(self) -> int:
        return sum(map(len, self.members))

    def __iter__(self) -> Iterator[TensorDictBase]:
        while True:
            yield self.sample()

    def __repr__(self) -> str:
        return f"Mix({list(self.members)}, shares={[round(share, 4) for share in self.shares]})"

    def sample(self, batch_size: int | None = None) -> TensorDictBase:
        """Draw a batch, of which each member supplies its share.

        Args:
            batch_size: By default, the mix's.
        """
        total = self.batch_size if batch_size is None else batch_size
        check_count("batch_size", total)
        assert total
        parts = self._draw(total)
        if len(shapes := {part.shape[1:] for _, part in parts}) > 1:
            raise SchemaError(f"The members sample windows of different shapes: {sorted(map(list, shapes))}.")
        leaves = [_leaves(part) for _, part in parts]
        _check_alike({number: part for (number, _), part in zip(parts, leaves, strict=True)})
        for (number, part), values in zip(parts, leaves, strict=True):
            values[("member",)] = torch.full(part.shape, number, device=part["action"].device)
            if TRAJECTORY in values:  # each member numbers its own from 0
                values[TRAJECTORY] = values[TRAJECTORY] * len(self.members) + number
            if TASK_INDEX in values and (positions := self._positions_of_tasks(self.members[number])):
                values[TASK_INDEX] = values[TASK_INDEX].new_tensor([*positions, NO_TASK])[values[TASK_INDEX]]
        _fill_implied(leaves)
        shared = [key for key in leaves[0] if len({_field(values.get(key)) for values in leaves}) == 1]
        joined = {key: _join([values[key] for values in leaves]) for key in shared}
        return type(parts[0][1])(joined, batch_size=(total, *shapes.pop()), device=parts[0][1].device)

    def update_tensordict_priority(self, batch: TensorDictBase) -> None:
        """Send each sample's `td_error` to the buffer that it came from.

        Args:
            batch: A batch of this mix, with its `index` and `member`.

        Example:
            ```python
            demos = lr.load_dataset({"observations": [[0.0], [0.1], [0.3]], "actions": [[0.1], [0.2]]})
            mix = lr.Mix([demos, demos.view(sampler=lr.PrioritizedSampler())])
            batch = mix.sample(4)
            batch["td_error"] = batch["action"].abs()
            mix.update_tensordict_priority(batch)
            ```
        """
        origins = batch["member"].reshape(len(batch), -1)[:, 0]
        for number, member in enumerate(self.members):
            if (own := origins == number).any():
                member.update_tensordict_priority(batch.select("index", member.priority_key, MASK, strict=False)[own])

    def state_dict(self) -> dict[str, Any]:
        """The shares, the order of the tasks, and each member's sampling state."""
        members = [member.state_dict() for member in self.members]
        return {
            "shares": self._shares.tolist(),
            "owed": self._owed.tolist(),
            "tasks": list(self._tasks),
            "members": members,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the shares and each member's sampling.

        Args:
            state_dict: From a mix with as many members.
        """
        if len(state_dict["members"]) != len(self.members):
            raise ConfigError(f"This state has {len(state_dict['members'])} members, not {len(self.members)}.")
        for member, state in zip(self.members, state_dict["members"], strict=True):
            member.load_state_dict(state)
        self._shares, self._owed = np.array(state_dict["shares"]), np.array(state_dict["owed"])
        self._tasks = {task: position for position, task in enumerate(upgrade_mix(state_dict)["tasks"])}

    def _positions_of_tasks(self, member: ReplayBuffer) -> list[int]:
        tasks = member.tasks if isinstance(member, ExperienceReplay) else []
        return [self._tasks.setdefault(task, len(self._tasks)) for task in tasks]

    def _draw(self, total: int) -> list[tuple[int, TensorDictBase]]:
        """Batches of `total` samples in all, each with its member's number, in the members' order."""
        parts: list[tuple[int, TensorDictBase]] = []
        shares = self._shares.copy()
        while (missing := total - sum(len(part) for _, part in parts)) > 0:
            for number, count in enumerate(self._counts(missing, shares)):
                if count % (unit := _unit(self.members[number])):
                    raise ConfigError(
                        f"Member {number} has a SliceSampler, so it needs a multiple of {unit} samples, but its share "
                        f"of {total} is {count}. Change the batch size or the shares, or use lerobot_rl.WindowSampler."
                    )
                while count > 0 and shares[number]:  # the last batch of an epoch may be short
                    try:
                        parts.append((number, self.members[number].sample(count)))
                        count -= len(parts[-1][1])
                    except EmptyBufferError:  # a writer took its last steps just after it was asked
                        shares[number] = 0
        return sorted(parts, key=lambda part: part[0])

    def _counts(self, total: int, shares: np.ndarray) -> list[int]:
        """Each share rounded down or up. What rounding takes is owed to the member, so shares are exact over time."""
        exact = self._portions(total, shares)
        counts = np.floor(exact + 1e-9).astype(int)
        self._owed += exact - counts
        claims = np.where(exact - counts > 1e-9, self._owed, -np.inf)
        rounded_up = np.argsort(-claims, kind="stable")[: total - counts.sum()]
        counts[rounded_up] += 1
        self._owed[rounded_up] -= 1
        return counts.tolist()

    def _portions(self, total: int, shares: np.ndarray) -> np.ndarray:
        """`total` divided among the members that can supply their part, which grows when another drops out."""
        if not shares.any():
            raise EmptyBufferError("No member with a share has anything to sample yet.")
        exact = total * shares / shares.sum()
        ready = [
            not part or _can_supply(member, part) for member, part in zip(self.members, exact.tolist(), strict=True)
        ]
        return exact if all(ready) else self._portions(total, shares * ready)


Dataset = ExperienceReplay | Mix
"""What an agent learns from."""

Data = TypeVar("Data", bound=Dataset)


def members_of(dataset: Dataset) -> list[ExperienceReplay]:
    """A buffer is its own one member."""
    members = list(dataset.members) if isinstance(dataset, Mix) else [dataset]
    for member in members:
        if not isinstance(member, ExperienceReplay):
            raise ConfigError(f"A Mix with a {type(member).__name__} can only be sampled. Import it with load_dataset.")
    return members


def shares_of(dataset: Dataset) -> Sequence[float]:
    return dataset.shares if isinstance(dataset, Mix) else (1.0,)


def for_each_member(dataset: Data, change: Callable[[ExperienceReplay], ExperienceReplay]) -> Data:
    """The same kind of dataset, of what `change` makes of each member."""
    members = list(map(change, members_of(dataset)))
    changed: Any = (
        Mix(members, dataset.shares, batch_size=dataset.batch_size) if isinstance(dataset, Mix) else members[0]
    )
    return changed


@transformed_keys.register
def _transformed_in_any(mix: Mix) -> set[Key]:
    return set().union(*map(transformed_keys, members_of(mix)))


@sampled_statistics.register
def _sampled_statistics(mix: Mix, keys: Sequence[Key]) -> TensorDict:
    return _mixed_statistics(mix, lambda member: sampled_statistics(member, keys))


@sampled_values.register
def _sampled_values(mix: Mix, key: Key, *, most: int) -> np.ndarray | None:
    distinct = np.zeros(0, np.float32)
    for member in members_of(mix):
        values = sampled_values(member, key, most=most)
        if values is None:
            return None
        distinct = np.union1d(distinct, values)
    return distinct if len(distinct) <= most else None


def _mixed_statistics(mix: Mix, statistics_of: Callable[[ExperienceReplay], TensorDict]) -> TensorDict:
    """Of the keys that all the members have, given each one's own."""
    drawn = [
        (member, share) for member, share in zip(members_of(mix), mix.shares, strict=True) if share and len(member)
    ]
    if not drawn:
        raise EmptyBufferError("No member with a share has steps to compute statistics of.")
    parts = [_leaves(statistics_of(member)) for member, _ in drawn]
    result = TensorDict()
    for key in {key[:-1] for key in parts[0] if all(key in part for part in parts)}:
        moments = Moments()
        for part, (_, share) in zip(parts, drawn, strict=True):
            moments.include(share, *(part[*key, name].double().numpy() for name in ("mean", "std", "min", "max")))
        result[key] = {name: torch.as_tensor(value, dtype=torch.float32) for name, value in moments.result().items()}
    return result


def _unit(member: ReplayBuffer) -> int:
    """What the size of a member's batch must be a multiple of."""
    sampler = member.sampler
    return (sampler.slice_len or sampler.num_slices) if isinstance(sampler, SliceSampler) else 1


def _can_supply(member: ReplayBuffer, part: float) -> bool:
    unit = _unit(member)
    return member.can_sample(unit * max(math.ceil(part / unit - 1e-9), 1))


Leaves = dict[Key, torch.Tensor]


def _leaves(batch: TensorDictBase) -> Leaves:
    return {as_key(key): value for key, value in batch.items(include_nested=True, leaves_only=True)}


def _field(value: torch.Tensor | None) -> Field | None:
    return None if value is None else Field(tuple(value.shape[1:]), value.dtype)  # type: ignore[arg-type]


def _check_data_specs(members: Sequence[ReplayBuffer]) -> None:
    ours = [(n, sampled_data_spec(member)) for n, member in enumerate(members) if isinstance(member, ExperienceReplay)]
    for (first, here), (second, there) in itertools.combinations(ours, 2):
        if conflict := here.conflict(there, (f"member {first}", f"member {second}")):
            raise SchemaError(f"These buffers cannot be mixed: {conflict}.")


def _check_alike(members: dict[int, Leaves]) -> None:
    schemas = {
        number: {
            key: _field(v) for key, v in leaves.items() if is_observation(key) or key in (("action",), ACTION_CHUNK)
        }
        for number, leaves in members.items()
    }
    first = next(iter(schemas), 0)
    for number, schema in schemas.items():
        if difference := first_difference(schemas[first], schema, (f"member {first}", f"member {number}")):  # type: ignore[arg-type]
            raise SchemaError(f"These buffers cannot be mixed: {difference.replace('torch.', '')}.")


def _fill_implied(parts: list[Leaves]) -> None:
    for key, value in _IMPLIED.items():
        if (example := next((part[key] for part in parts if key in part), None)) is not None:
            for part in parts:
                part.setdefault(key, example.new_full((len(part[("member",)]), *example.shape[1:]), value))


def _join(tensors: list[torch.Tensor]) -> torch.Tensor:
    first = tensors[0]
    if first.dtype != torch.uint8 or not first.is_cpu:
        return torch.cat(tensors)
    frames = pool.empty((sum(map(len, tensors)), *first.shape[1:]), np.dtype(np.uint8))
    return torch.from_numpy(np.concatenate([tensor.numpy() for tensor in tensors], out=frames))
