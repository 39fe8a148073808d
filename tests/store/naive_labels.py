"""A seeded history of writes, edits and undos, and a naive model of what it leaves."""

import copy

import numpy as np
import torch

from lerobot_rl.testing.episodes import make_episode, stamped

CAPACITY = 40
TASKS = ["lift", 'say "hi"\n<b>', 7, None]
PAID = 5.0


def sparse_episode(tag, length, *, success=False, **options):
    episode = make_episode(tag, length, terminal=success, success=success, **options)
    episode["next", "reward"] = PAID * episode["next", "success"].float()
    return episode


class NaiveLabels:
    """Every episode ever written, and a stack of all the edits that were ever in force."""

    def __init__(self):
        self.episodes, self.history, self.tasks = [], [{}], []

    def write(self, episode, task):
        self.episodes.append((stamped(episode, len(self.episodes)), task))
        self.note(task)

    def edit(self, numbers, reset=False, **changes):
        edits = copy.deepcopy(self.history[-1])
        for number in numbers:
            edit = ({} if reset else edits.pop(number, {})) | changes
            if "success" in changes and "reward" not in changes:
                edit.pop("reward", None)
            as_recorded = {"drop": False, "keep": range(len(self.episodes[number][0]))}
            edits[number] = {name: value for name, value in edit.items() if as_recorded.get(name) != value}
        if (edits := {number: edit for number, edit in edits.items() if edit}) != self.history[-1]:
            self.history.append(edits)
            self.note(changes.get("task"))

    def note(self, task):
        if task not in (None, "", *self.tasks):
            self.tasks.append(task)

    @property
    def written(self):
        return sum(len(episode) for episode, _ in self.episodes)

    def stored(self, oldest=None):
        """Each episode that has a step left, by number: its recorded steps, and how many of those are evicted."""
        oldest, start, found = max(self.written - CAPACITY, 0) if oldest is None else oldest, 0, {}
        for number, (episode, _) in enumerate(self.episodes):
            if start + len(episode) > oldest:
                found[number] = episode.clone().set("index", start + torch.arange(len(episode))), max(oldest - start, 0)
            start += len(episode)
        return found

    def served(self, oldest=None):
        """The episodes as they should be read, each with its task."""
        found = []
        for number, (episode, evicted) in self.stored(oldest).items():
            edit = self.history[-1].get(number, {})
            keep, outcome = edit.get("keep", range(len(episode))), episode["next"]
            last, end = keep[-1], "truncated" if keep.stop < len(episode) else None
            if edit.get("success") is False:
                end = "truncated" if outcome["success"][-1] else end
                outcome["success"][:], outcome["reward"][:] = False, 0
            if edit.get("success"):
                outcome["success"][last], end = True, "terminated"
            if "reward" in edit:
                outcome["reward"][last] = edit["reward"]
            if end:
                outcome["done"][last] = True
                outcome["terminated"][last], outcome["truncated"][last] = end == "terminated", end == "truncated"
            task = edit.get("task", self.episodes[number][1]) or None
            if self.tasks:
                episode["task_index"] = torch.full(episode.shape, self.tasks.index(task) if task else -1)
            if not edit.get("drop") and evicted < keep.stop:
                found.append((episode[max(keep.start, evicted) : keep.stop], task))
        return found


def operations(seed, model):
    """For ever: a function that changes a real buffer. The model has the change by the time that it is yielded."""
    random = np.random.default_rng(seed)
    while True:
        kind = random.choice(["write", "edit", "undo"], p=[0.35, 0.5, 0.15]) if model.episodes else "write"
        if kind == "write":
            yield _write(random, model)
        elif kind == "edit":
            yield _edit(random, model)
        elif len(model.history) > 1:
            model.history.pop()
            yield lambda replay: replay.undo()


def _write(random, model):
    length, tag = int(random.integers(1, 12)), len(model.episodes)
    takeover = np.flatnonzero(random.random(length) < 0.5)
    episode = sparse_episode(tag, length, success=random.random() < 0.4, takeover=takeover)
    task, is_streamed = TASKS[random.integers(len(TASKS))], random.random() < 0.3
    model.write(episode, task)

    def write(replay):
        if is_streamed:
            for time, step in enumerate(episode):
                replay.add(step, task=task if time == tag % length else None)
        else:
            replay.extend(episode, task=task)

    return write


def _edit(random, model):
    stored = model.stored()
    number = int(random.choice(list(stored)))
    episode, evicted = stored[number]
    stop = int(random.integers(evicted, len(episode))) + 1
    choices = [
        {"success": True, "reward": PAID},
        {"success": False},
        {"drop": True},
        {"drop": False},
        {"keep": range(int(random.integers(stop)), stop)},
        {"keep": range(int(random.integers(stop)), stop)},
        {"task": ["lift", "stack", 8, ""][random.integers(4)]},
        {"reset": True},
    ]
    changes = choices[random.integers(len(choices))] | (choices[random.integers(len(choices))] if stop % 2 else {})
    if changes.get("success") is False:
        changes.pop("reward", None)
    numbers = [number] if "keep" in changes else sorted({number, int(random.choice(list(stored)))})
    model.edit(numbers, **changes)
    return lambda replay: replay.edit(numbers, **changes)
