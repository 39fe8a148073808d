"""Agents that are conditioned on a task. Their policy lists the tasks in `known_tasks`, and reads `task_index`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase

from lerobot_rl.errors import ConfigError, DatasetError, suggestion
from lerobot_rl.replay.mix import Dataset, Mix, members_of
from lerobot_rl.replay.sampling.options import SampleOptions
from lerobot_rl.spec.episode import TASK, TASK_INDEX
from lerobot_rl.spec.metadata import Task, as_task


def known_tasks(policy: object) -> tuple[Task, ...]:
    """Empty for a policy that is not conditioned on a task."""
    return tuple(getattr(policy, "known_tasks", ()))


def with_tasks_listed(settings: Mapping[str, Any], dataset: Dataset | None) -> Mapping[str, Any]:
    """With the dataset's tasks as the setting `tasks`, where that is True or is None and there are several."""
    asked = settings.get("tasks", False)
    if asked is None and dataset is not None and has_several_tasks(dataset):
        return {**settings, "tasks": dataset.tasks}
    if asked is not True:
        return settings
    if dataset is None or not dataset.tasks:
        raise ConfigError(
            f"tasks=true takes the dataset's tasks, but {'there is no dataset' if dataset is None else 'it has none'}. "
            "List them instead, or give the episodes theirs with edit."
        )
    return {**settings, "tasks": dataset.tasks}


def tasks_in(replay: Dataset) -> list[Task]:
    """Those that a step of this buffer or view has."""
    if isinstance(replay, Mix):
        return list(dict.fromkeys(task for member in members_of(replay) for task in tasks_in(member)))
    indices = replay.view(seed=0, transform=None)[TASK_INDEX].unique().tolist() if replay.tasks and len(replay) else []
    return [replay.tasks[index] for index in indices if index >= 0]


def has_several_tasks(dataset: Dataset) -> bool:
    return len(dataset.tasks) > 1 and len(tasks_in(dataset)) > 1


def check_tells_tasks_apart(policy: object, dataset: Dataset) -> None:
    """A policy that lists no tasks on purpose has an empty `known_tasks`."""
    if not hasattr(policy, "known_tasks") and has_several_tasks(dataset):
        raise ConfigError(
            f"The dataset has {len(tasks_in(dataset))} tasks, and this policy would blend them. Choose one with "
            "view(task=…), or list them in the policy's known_tasks and read 'task_index'. An empty list blends them."
        )


def numbering_for(policy: object, replay: Dataset) -> SampleOptions:
    """The options of a view whose `task_index` points into the policy's tasks."""
    if not (known := known_tasks(policy)):
        return SampleOptions()
    if set(replay.tasks) - set(known) and (unknown := [task for task in tasks_in(replay) if task not in known]):
        raise DatasetError(
            f"{members_of(replay)[0].root} has the task {unknown[0]!r}, which the agent was not made for. "
            "Make the agent with all the tasks, or choose its own with view(task=…)."
        )
    return SampleOptions(task_order=known)


def index_of(task: Task | None, known: Sequence[Task]) -> int:
    """A policy that knows only one task need not be told."""
    if task in known or (task is None and len(known) == 1):
        return 0 if task is None else known.index(task)
    if task is None:
        names = ", ".join(map(repr, known))
        raise ConfigError(f"This policy knows {len(known)} tasks, so name one with task=. They are {names:.500}.")
    raise ConfigError(f"This policy does not know the task {task!r}. {suggestion(str(task), map(str, known)):.500}")


def tell_tasks(policy: torch.nn.Module) -> None:
    """Have a policy find the `task_index` of a step that names its task. A hook leaves its class as it is."""
    if known_tasks(policy):
        policy.register_forward_pre_hook(_set_task_index)


def _set_task_index(policy: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
    if not (arguments and isinstance(step := arguments[0], TensorDictBase)):
        return
    named = step.get(TASK, None)
    if named is None and step.get(TASK_INDEX, None) is not None:
        return
    known, tasks = known_tasks(policy), [None] if named is None else named.reshape(-1).tolist()
    indices = torch.tensor([index_of(as_task(task), known) for task in tasks])
    step.set(TASK_INDEX, indices.expand(step.numel()).reshape(step.shape))
