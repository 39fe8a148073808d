"""From the steps that an env returns to episodes as they are stored."""

from collections.abc import Sequence

import torch
from tensordict import NonTensorData, TensorDictBase
from torchrl.data import ReplayBuffer
from torchrl.envs import EnvBase

from lerobot_rl.envs.operator_reports import REPORT, TELLS_SUCCESS
from lerobot_rl.envs.traits import clips_actions, reports_sent_action
from lerobot_rl.replay.buffer import ExperienceReplay
from lerobot_rl.spec.episode import (
    ACTION,
    DONE,
    INTERVENTION,
    JUDGEMENT,
    PER_EPISODE,
    SUCCESS,
    TASK,
    TERMINATED,
    TRUNCATED,
    Key,
    Outcome,
    as_key,
    is_observation,
)
from lerobot_rl.spec.metadata import Task

_TIMESTAMP = ("info", "pace", "timestamp")
_JUDGED = ("next", "info", "judged")
_BLOCK = 64  # steps that are stacked along the way, since stacking all at the end would keep an arm waiting
_UNSTORED = ("success", REPORT, ("next", REPORT), ("next", "_step"))


class EpisodeBuilder:
    """Gathers one episode for each member of an env's batch, and writes those to `replay` if there is one.

    A single env's steps go to one of our buffers as they happen. A batch's are written when all have ended, which keeps
    its episodes in order. Without `frames`, images are held no longer than writing them takes.
    """

    def __init__(
        self, env: EnvBase, keep: Sequence[Key], replay: ReplayBuffer | None, frames: bool, tasks: Sequence[Task | None]
    ) -> None:
        self._tasks = tasks
        self._kept = [*env.observation_keys, *env.action_keys, *keep, INTERVENTION, "next"]
        self._replay, self._frames = replay, frames
        self._bounds = env.action_spec if clips_actions(env) else None
        self._sent = reports_sent_action(env)
        self._judgement: dict[str, str] | None = None  # the per-episode value, as of the last step
        self._streaming = replay if isinstance(replay, ExperienceReplay) and not env.ndim else None
        specs = {as_key(key): spec for key, spec in env.observation_spec_unbatched.items(True, True)}
        self._cameras = [key for key, spec in specs.items() if is_observation(key) and spec.ndim >= 2]
        holds_frames = frames or (replay is not None and self._streaming is None)
        self._tapes = {key: _Tape() for key in self._cameras if holds_frames}
        self._blocks: list[tuple[TensorDictBase, list[list[int]]]] = []
        self._steps: list[tuple[TensorDictBase, list[int]]] = []  # since the last block, with the members that took it
        self._discarded: set[int] = set()
        self._written: set[int] = set()

    def __len__(self) -> int:
        return _BLOCK * len(self._blocks) + len(self._steps)

    def begin(self, first: TensorDictBase) -> None:
        for key, tape in self._tapes.items():
            tape.put(0, first[key])

    def add(self, step: TensorDictBase, members: list[int], is_cut: bool) -> torch.Tensor | None:
        """A step that `members` took, which with `is_cut` is their last. Returns where an operator drove it, if so."""
        if len(self._steps) == _BLOCK:
            self._blocks, self._steps = self._in_blocks(), []
        taken_over = _raised(step, "is_intervention")
        executed = _report_of(step, "teleop_action")
        stored = _as_stored(step.select(*self._kept, strict=False), taken_over, executed)
        if self._sent and executed is not None:
            stored[ACTION] = executed.reshape(stored[ACTION].shape).to(stored[ACTION].dtype)
        elif self._bounds is not None:
            stored[ACTION] = self._bounds.project(stored[ACTION].clone())
        if is_cut:
            _end(stored)
        if not step.ndim and stored[DONE]:  # nobody judges a batch
            self._judgement = _judgement_of(step)
        if (discards := _raised(step, "rerecord_episode")) is not None:
            self._discarded |= {member for member in members if discards.reshape(-1)[member]}
        for key, tape in self._tapes.items():
            tape.put(len(self) + 1, step["next", *key])
        self._steps.append((stored.exclude(*self._cameras, *(("next", *key) for key in self._cameras)), members))
        if self._streaming is not None:
            self._stream(self._streaming, stored)
        return taken_over

    def finish(self) -> dict[int, TensorDictBase | None]:
        """Each member's episode, now durable, or None if the operator discarded it. A second call writes none twice."""
        if self._streaming is not None and self._discarded:
            self._streaming.discard(self)
        elif self._streaming is not None:
            self._streaming.cut(self)  # after an error, no step has said that it was the last
        blocks = self._in_blocks()
        record: TensorDictBase = torch.cat([block for block, _ in blocks], -1).cpu()
        takers = [members for _, steps in blocks for members in steps]
        episodes: dict[int, TensorDictBase | None] = dict.fromkeys(takers[0])
        for member in episodes.keys() - self._discarded:
            length = sum(member in members for members in takers)
            episode = (record[member] if record.ndim > 1 else record)[:length].apply(torch.clone)
            episode[-1] = _end(episode[-1])
            for key, tape in self._tapes.items():
                frames = tape.take(length + 1, member if record.ndim > 1 else None)
                episode.update({key: frames[:-1], ("next", *key): frames[1:].clone()})
            for name, value in (self._judgement or {}).items():
                episode.set((PER_EPISODE, name), NonTensorData(value, batch_size=episode.shape))
            task = self._tasks[member]
            episodes[member] = episode if task is None else episode.set_non_tensor(TASK, task)
        if self._replay is not None and self._streaming is None:
            self._write(self._replay, episodes)
        return episodes

    def _in_blocks(self) -> list[tuple[TensorDictBase, list[list[int]]]]:
        if not self._steps:
            return self._blocks
        steps, takers = map(list, zip(*self._steps, strict=True))
        return [*self._blocks, (torch.stack(steps, -1), takers)]

    def _stream(self, replay: ExperienceReplay, step: TensorDictBase) -> None:
        """Exactly once, even if a second signal comes in the middle."""
        if self._discarded:
            replay.discard(self)
            return
        before = replay.write_count
        try:
            replay.add(step, stream=self, task=self._tasks[0], per_episode=self._judgement)
        except KeyboardInterrupt:
            if replay.write_count == before:
                replay.add(step, stream=self, task=self._tasks[0], per_episode=self._judgement)
            raise
        except BaseException:
            self._steps.pop()  # so that the episode that is yielded is the one that is stored
            raise

    def _write(self, replay: ReplayBuffer, episodes: dict[int, TensorDictBase | None]) -> None:
        for member, episode in episodes.items():
            if episode is not None and member not in self._written:
                self._written.add(member)
                replay.extend(episode)
            if episode is not None and not self._frames:
                episodes[member] = episode.exclude(*self._cameras, *(("next", *key) for key in self._cameras))


class _Tape:
    """One camera's frames in one block of memory. Unlike many small ones, that goes back to the system when freed."""

    def __init__(self) -> None:
        self._frames = torch.empty(0)

    def put(self, time: int, frame: torch.Tensor) -> None:
        if time >= len(self._frames):
            longer = torch.empty(max(2 * time, 32), *frame.shape, dtype=frame.dtype)  # untouched pages cost nothing
            if time:
                longer[:time] = self._frames
            self._frames = longer
        self._frames[time] = frame

    def take(self, length: int, member: int | None) -> torch.Tensor:
        if member is not None:
            return self._frames[:length, member].clone(memory_format=torch.contiguous_format)
        self._frames = self._frames[:length].clone()
        return self._frames


def _as_stored(step: TensorDictBase, taken_over: torch.Tensor | None, executed: torch.Tensor | None) -> TensorDictBase:
    """No tensor is changed in place, since the env and the next step may share it."""
    step = step.exclude(*_UNSTORED).copy()
    never = torch.zeros(*step.shape, 1, dtype=torch.bool, device=step[DONE].device)
    step.setdefault(TRUNCATED, never)
    step.setdefault(INTERVENTION, never)
    step[SUCCESS] = step.get(SUCCESS, step.get(("next", "is_success"), never)).reshape(never.shape).bool()
    if (timestamp := step.get(_TIMESTAMP, None)) is not None:
        step["timestamp"] = timestamp.reshape(never.shape)
    if taken_over is not None:
        step[INTERVENTION] = step[INTERVENTION] | taken_over.reshape(never.shape)
    if taken_over is not None and executed is not None:
        action = step[ACTION]
        where = taken_over.reshape(*step.shape, *[1] * (action.ndim - step.ndim))
        step[ACTION] = torch.where(where, executed.reshape(action.shape).to(action.dtype), action)
    return step


def is_unjudged(episode: TensorDictBase) -> bool:
    return bool(episode.get_non_tensor((PER_EPISODE, JUDGEMENT), None) == Outcome.UNJUDGED)


def _judgement_of(step: TensorDictBase) -> dict[str, str] | None:
    """A person's outcome; or, on hardware that cannot tell a success, that there is none yet. Else the flags stand."""
    judged = step.get(_JUDGED, None)
    if judged is not None and judged:
        return {JUDGEMENT: Outcome.SUCCESS.value if step[SUCCESS] else Outcome.FAILURE.value}
    told = step.get(("next", REPORT, TELLS_SUCCESS), None)
    return None if told is None or told else {JUDGEMENT: Outcome.UNJUDGED.value}


def _end(step: TensorDictBase) -> TensorDictBase:
    """Make a step the last of its episode, which is then truncated unless it terminated."""
    return step.update({DONE: torch.ones_like(step[DONE]), TRUNCATED: step[TRUNCATED] | ~step[TERMINATED]})


def _report_of(step: TensorDictBase, name: str) -> torch.Tensor | None:
    """An entry of the operator's report, which a stock env can have under `info`."""
    return step.get(("next", REPORT if REPORT in step["next"] else "info", name), None)


def _raised(step: TensorDictBase, name: str) -> torch.Tensor | None:
    """A flag of the operator's report, unless it is false for every member."""
    flags = _report_of(step, name)
    return flags.bool() if flags is not None and flags.any() else None
