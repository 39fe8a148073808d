"""Datasets are moved, copied, merged, reordered and imported anew between edits, beside a naive model."""

import copy
import dataclasses
import itertools
import os
import shutil

import numpy as np
import pytest

import lerobot_rl as lr
from tests.data.labelled import episode, save, save_each

OPTIONS = [{}, {}, {"ends": "terminated"}, {"success": True}, {"keys": {"observations.force": None}}]


@dataclasses.dataclass
class Episode:
    """It carries its own edits, so they go wherever it does."""

    tag: int
    task: str
    done: list = dataclasses.field(default_factory=list)  # each a time and the labels from then on
    undone: list = dataclasses.field(default_factory=list)  # the same, with the time of the undo
    last_edited: int = -1

    @property
    def labels(self):
        return self.done[-1][1] if self.done else {"drop": False, "task": self.task, "keep": None}


@dataclasses.dataclass
class Dataset:
    path: object
    episodes: list
    is_folder: bool

    def write(self):
        (save_each if self.is_folder else save)(self.path, [episode(each.tag, each.task) for each in self.episodes])


class World:
    def __init__(self, root, seed):
        self.root = root
        self.random = np.random.default_rng(seed)
        self.count = itertools.count()
        self.datasets = []
        for is_folder in (False, True):
            twins = [Episode(100 + is_folder, task) for task in ("red", "blue")]
            episodes = [self.new_episode(), *twins, self.new_episode()]
            self.datasets.append(Dataset(self.new_path(is_folder), episodes, is_folder))
            self.datasets[-1].write()

    def pick(self, items):
        return items[self.random.integers(len(items))]

    def new_episode(self):
        return Episode(200 + next(self.count), "lift")

    def new_path(self, is_folder):
        folder = self.root / self.pick(["here", "there"])
        folder.mkdir(exist_ok=True)
        return folder / f"{'set' if is_folder else 'file'}{next(self.count)}x{'' if is_folder else '.pkl'}"

    def load(self, datasets, *, whole=False):
        """With any options, and the model's episodes for it."""
        episodes = [each for dataset in datasets for each in dataset.episodes]
        options = dict(self.pick(OPTIONS))
        if not whole and self.random.random() < 0.3:
            options["episodes"] = sorted(self.random.permutation(len(episodes))[:3].tolist())
            episodes = [episodes[number] for number in options["episodes"]]
        if self.random.random() < 0.2:
            options["root"] = self.root / f"cache{next(self.count)}"
        return lr.load_dataset([dataset.path for dataset in datasets], **options), episodes

    def some(self):
        return [self.datasets[place] for place in self.random.permutation(len(self.datasets))[: self.pick([1, 1, 2])]]

    def check(self, loaded, episodes):
        for number, each in enumerate(episodes):
            actual = loaded.labels(number)
            assert {"drop": actual.dropped, "task": actual.task, "keep": actual.keep} == each.labels
        kept = [each.tag for each in episodes if not each.labels["drop"]]
        assert [int(each["observation", "state"][0, 0]) for each in loaded.episodes()] == kept

    def edit(self):
        loaded, episodes = self.load(self.some())
        numbers = sorted(set(self.random.integers(len(episodes), size=2).tolist()))
        change = self.pick([{"drop": True}, {"drop": False}, {"task": f"t{next(self.count)}"}, {"keep": range(1, 3)}])
        changed = [number for number in numbers if episodes[number].labels | change != episodes[number].labels]
        time = next(self.count)
        for each in map(episodes.__getitem__, changed):
            each.done.append((time, each.labels | change))
            each.last_edited = time
        assert loaded.edit(numbers, **change) == changed
        self.check(loaded, episodes)

    def undo(self):
        loaded, episodes = self.load(self.some())
        latest = max((each.done[-1][0] for each in episodes if each.done), default=None)
        numbers = [number for number, each in enumerate(episodes) if each.done and each.done[-1][0] == latest]
        time = next(self.count)
        for each in map(episodes.__getitem__, numbers):
            each.undone.append((*each.done.pop(), time))
        self.revisit(loaded.undo, numbers)
        self.check(loaded, episodes)

    def redo(self):
        loaded, episodes = self.load(self.some())
        since = max(each.last_edited for each in episodes)
        ready = {n: each.undone[-1][0] for n, each in enumerate(episodes) if each.undone and each.undone[-1][2] > since}
        numbers = [number for number, time in ready.items() if time == min(ready.values())]
        for each in map(episodes.__getitem__, numbers):
            each.done.append(each.undone.pop()[:2])
        self.revisit(loaded.redo, numbers)
        self.check(loaded, episodes)

    def revisit(self, method, numbers):
        if numbers:
            assert method() == numbers
        else:
            with pytest.raises(lr.LeRobotRLError, match="no edit to"):
                method()

    def move(self):
        dataset = self.pick(self.datasets)
        old, dataset.path = dataset.path, self.new_path(dataset.is_folder)
        old.rename(dataset.path)
        log = old.with_name(f"{old.name}.lerobot_rl.labels")
        if log.exists() and self.random.random() < 0.5:
            log.rename(f"{dataset.path}.lerobot_rl.labels")

    def copy(self):
        original = self.pick(self.datasets)
        lr.load_dataset(original.path)  # which fetches a log that a move has left behind
        twin = Dataset(self.new_path(original.is_folder), copy.deepcopy(original.episodes), original.is_folder)
        if original.is_folder:
            shutil.copytree(original.path, twin.path)
        else:
            for path in original.path.parent.glob(f"{original.path.name}*"):
                shutil.copy(path, twin.path.with_name(path.name.replace(original.path.name, twin.path.name)))
        lr.load_dataset(twin.path)  # a file that was never seen with its log cannot be traced to it
        self.datasets = [*self.datasets[-2:], twin]

    def rewrite(self):
        dataset = self.pick(self.datasets)
        lr.load_dataset(dataset.path)
        episodes = [*dataset.episodes, self.new_episode()]
        dataset.episodes = [episodes[place] for place in self.random.permutation(len(episodes))[: self.pick([4, 5])]]
        dataset.write()

    def clear_cache(self):
        shutil.rmtree(os.environ["XDG_CACHE_HOME"], ignore_errors=True)


@pytest.mark.parametrize("seed", [0, 29, 31, 69])
def test_labels_stay_with_their_episodes(tmp_path, no_syncs, seed):
    world = World(tmp_path, seed)
    actions = [world.edit] * 4 + [world.undo, world.undo, world.redo, world.move, world.copy, world.clear_cache]
    for _ in range(40):
        world.pick([*actions, world.rewrite, world.rewrite])()
    for dataset in world.datasets:
        world.check(*world.load([dataset], whole=True))
