"""Gymnasium envs that are reset and stepped together, as arrays in the episode layout. One env is a batch of one."""

import abc
import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from lerobot_rl.envs.actions import actions_of
from lerobot_rl.envs.conversion import Observations
from lerobot_rl.envs.display import Display
from lerobot_rl.envs.info import SUCCESS_NAMES, InfoReader, info_fields, succeeded, tells_success, with_plain_keys
from lerobot_rl.envs.operator_reports import REPORT, REPORTING_NAMES, TELLS_SUCCESS, operator_report
from lerobot_rl.envs.traits import action_as_sent, data_spec_of, has_gym_hil_controls, is_hardware, layers, step_limit
from lerobot_rl.envs.wrappers.intervention import InterventionWrapper
from lerobot_rl.spec.data_spec import DataSpec
from lerobot_rl.spec.episode import Columns, Field, Key, Schema
from lerobot_rl.spec.metadata import Task, as_task

Info = Mapping[Any, Any]
Members = Sequence[int]
"""Positions in a batch, in rising order."""
Seeds = Sequence[int | None]

FLAG = Field((1,), np.dtype(bool))
REWARD: Key = ("reward",)
_STEP_COUNT: Key = ("step_count",)
_ENDS: tuple[Key, ...] = (("terminated",), ("truncated",), ("done",))
_INTERVENED: Key = (REPORT, "is_intervention")
_DISCARDED: Key = (REPORT, "rerecord_episode")
_EXECUTED: Key = (REPORT, "teleop_action")


@functools.cache
def never(*shape: int) -> np.ndarray:
    """Flags that are all false, as most are at most steps. One read-only array stands for all of a shape."""
    flags = np.zeros(shape, bool)
    flags.flags.writeable = False
    return flags


def mask_of(members: Members, size: int) -> np.ndarray:
    mask = np.zeros(size, bool)
    mask[list(members)] = True
    return mask


class EnvBatch(abc.ABC):
    """Every array is `[size, ...]` and is never changed afterwards. A row of an env that took no part means nothing.

    Attributes:
        now: What each env shows before its next step.
        tasks: Of each env's episode, if it says.
        resets_one: Whether one env can be seeded and reset at any time, without a change to the others.
        cannot_start: Where envs only restart by themselves, those that have not just done so.
    """

    resets_one = True
    cannot_start: Collection[int] = ()
    is_hardware = False
    clips_actions = False
    reports_sent_action = False
    step_limit: int | None = None
    metadata: dict[str, Any]

    def __init__(self, size: int, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.size = size
        self.observations = Observations(observation_space)
        self.actions = actions_of(action_space)
        self.data_spec = DataSpec(names={"action": self.actions.names} if self.actions.names else {})
        self.now: Columns = {}
        self.tasks: list[Task | None] = [None] * size
        self.reports_success = False
        self._info = InfoReader({})
        self._plain_names: set[Any] = set()  # the keys of `info` that are known to be no enums
        self._neutral = np.broadcast_to(self.actions.neutral, (size, *self.actions.shape))

    @abc.abstractmethod
    def reset(self, members: Members, seeds: Seeds, *, whole: bool, **options: Any) -> None:
        """Begin an episode in each of `members`. With `whole`, no other env has an episode that must go on."""

    @abc.abstractmethod
    def step(self, actions: np.ndarray, members: Members) -> Columns:
        """What follows from the `actions` of `members`. After an end it has the episode's own last observation."""

    @abc.abstractmethod
    def render(self, members: Members) -> list[np.ndarray]:
        """A uint8 `[H, W, 3]` frame of each."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def fields(self) -> Schema:
        """Of all that an env shows, but for the flags of an end."""
        flags = [_INTERVENED, _DISCARDED]
        if self.is_hardware:
            flags.append((REPORT, TELLS_SUCCESS))
        fields = self.observations.fields | self._info.fields | dict.fromkeys(flags, Field((), FLAG.dtype))
        fields[_EXECUTED] = Field(self.actions.shape, np.dtype(np.float32))
        return fields | {_STEP_COUNT: Field((1,), np.dtype(np.int64)), ("success",): FLAG}

    def _carry_info(self, fields: Schema) -> None:
        self._info = InfoReader(fields)
        self.reports_success = any(("info", name) in fields for name in SUCCESS_NAMES)

    def _after_reset(self, observed: Columns, infos: Sequence[Info]) -> Columns:
        columns = observed | self._told(infos, None)
        columns |= dict.fromkeys(_ENDS, never(len(infos), 1))
        columns[_STEP_COUNT] = np.zeros((len(infos), 1), np.int64)
        return columns

    def _after_step(
        self, infos: Sequence[Info], actions: np.ndarray, rewards: Any, terminated: Any, truncated: Any
    ) -> Columns:
        """All but the observations and the count, from a value of each argument for each env."""
        count = len(infos)
        columns = self._told(infos, actions)
        try:
            columns[REWARD] = np.array(rewards, np.float32).reshape(count, 1)
        except ValueError:  # some are arrays, and some are not
            columns[REWARD] = np.array([np.reshape(reward, 1) for reward in rewards], np.float32)
        if any(terminated) or any(truncated):
            ends = np.array([list(map(bool, terminated)), list(map(bool, truncated))]).reshape(2, count, 1)
            columns.update(zip(_ENDS, [*ends, ends.any(0)], strict=True))
        else:
            columns |= dict.fromkeys(_ENDS, never(count, 1))
        return columns

    def _told(self, infos: Sequence[Info], actions: np.ndarray | None) -> Columns:
        """What the envs' infos say. Only a step, which has `actions`, has an operator's report."""
        count = len(infos)
        names = set().union(*infos)
        if not names <= self._plain_names:
            infos = [with_plain_keys(info) for info in infos]
            names = set().union(*infos)
            self._plain_names |= names
        columns = self._info(infos)
        columns["success",] = never(count, 1)
        columns[_INTERVENED] = never(count)
        columns[_DISCARDED] = never(count)
        if not names.isdisjoint(SUCCESS_NAMES):
            columns["success",] = np.array([[succeeded(info)] for info in infos])
            self.reports_success |= actions is not None
        if self.is_hardware:
            columns[REPORT, TELLS_SUCCESS] = np.array([actions is not None and tells_success(info) for info in infos])
        if actions is None:
            columns[_EXECUTED] = np.zeros((count, *self.actions.shape), np.float32)
            return columns
        columns[_EXECUTED] = actions.astype(np.float32, copy=False)
        if not names.isdisjoint(REPORTING_NAMES):
            reports = list(map(operator_report, infos, self.actions.for_each(actions)))
            for report in reports:
                report["teleop_action"] = self.actions.as_reported(report["teleop_action"])
            for key in (_INTERVENED, _DISCARDED, _EXECUTED):
                columns[key] = np.array([report[key[1]] for report in reports], columns[key].dtype)
        if self.actions.starts_elsewhere:
            columns[_EXECUTED] -= self.actions.first_choice
        return columns

    def _with_rows(self, members: Members, rows: Columns) -> Columns:
        """`now`, with these rows in place of those of `members`."""
        if len(members) == self.size:
            return rows
        columns = {}
        for key, values in rows.items():
            before = self.now.get(key)
            columns[key] = values[:1].repeat(self.size, 0) if before is None else before.copy()
            columns[key][list(members)] = values
        return columns


class EnvList(EnvBatch):
    """Envs of one kind, stepped in turn in this process. With `info`, the first is probed for its keys."""

    def __init__(self, envs: Sequence[gymnasium.Env], *, info: bool = True) -> None:
        first = envs[0]
        self.envs = list(envs)
        self._displays = [Display(env) for env in envs]
        super().__init__(len(envs), first.observation_space, first.action_space)
        self.metadata = first.metadata
        self.is_hardware = is_hardware(first)
        self.step_limit = step_limit(first)
        said = data_spec_of(first)
        self.data_spec = dataclasses.replace(said, names=said.names | self.data_spec.names)
        self.clips_actions = getattr(first.unwrapped, "clips_actions", False)
        self.reports_sent_action = action_as_sent(first) is not None
        self.tasks = [_task_of(env, {}) for env in envs]
        self._ones = np.ones((len(envs), 1), np.int64)  # adding these is faster than adding 1
        self._from_gym_hil = has_gym_hil_controls(first)
        probed = self._probe_info(first) if info and not self.is_hardware else {}
        self._carry_info(_declared_info(first) | probed)

    def reset(self, members: Members, seeds: Seeds, *, whole: bool, **options: Any) -> None:
        observations = []
        infos = []
        for member, seed in zip(members, seeds, strict=True):
            observation, info = self._displays[member].reset(seed=seed, **options)
            self.tasks[member] = _task_of(self.envs[member], info)
            observations.append(observation)
            infos.append(info)
        self.now = self._with_rows(members, self._after_reset(self.observations.of_each(observations), infos))

    def step(self, actions: np.ndarray, members: Members) -> Columns:
        counts = self.now.get(_STEP_COUNT, 0) + self._ones
        if len(members) < self.size:
            actions = actions[list(members)]
            counts = counts[list(members)]
        actions = self.actions.for_envs(actions)
        results = []
        for member, action in zip(members, self.actions.for_each(actions), strict=True):
            results.append(self._displays[member].step(action))
        observations, rewards, terminated, truncated, infos = zip(*results, strict=True)

        columns = self.observations.of_each(observations)
        columns |= self._after_step(infos, actions, rewards, terminated, truncated)
        columns[_STEP_COUNT] = counts
        if self.reports_sent_action:
            columns[_EXECUTED][:] = [action_as_sent(self.envs[member]) for member in members]
        if self._from_gym_hil:  # whose input wrapper calls a time limit both
            columns["terminated",] = columns["terminated",] & (~columns["truncated",] | columns["success",])
        columns = self._with_rows(members, columns)
        self.now = without_reward(columns)
        return columns

    def render(self, members: Members) -> list[np.ndarray]:
        return [self._displays[member].render() for member in members]

    def close(self) -> None:
        for display in self._displays:
            display.close()

    def _probe_info(self, env: gymnasium.Env) -> Schema:
        if isinstance(env, InterventionWrapper):  # the operator is not there yet
            env = env.env
        neutral = self.actions.for_each(self.actions.for_envs(self._neutral))[0]
        return info_fields(with_plain_keys(env.reset()[1]), with_plain_keys(env.step(neutral)[4]))


def without_reward(columns: Columns) -> Columns:
    columns = dict(columns)
    del columns[REWARD]
    return columns


def task_among(said: Sequence[Any]) -> Task | None:
    return next((as_task(task) for task in said if isinstance(task, str | np.integer) or type(task) is int), None)


def _task_of(env: gymnasium.Env, info: Info) -> Task | None:
    """From a reset's `info`, or from the attribute in which LeRobot's envs have it."""
    return task_among([info.get("task"), *(getattr(layer, "task_description", None) for layer in layers(env))])


def _declared_info(env: gymnasium.Env) -> Schema:
    fields: Schema = {}
    for layer in layers(env):
        fields |= info_fields(vars(layer).get("example_info", {}))
    return fields
