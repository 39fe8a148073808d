"""Tasks, per-episode values and edits: their examples, their refusals, and their files."""

import json
import shutil

import numpy as np
import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.collect import wire
from lerobot_rl.store.labels import log
from lerobot_rl.testing.crashes import processes
from lerobot_rl.testing.episodes import assert_same, make_episode
from tests.paths import FIXTURES
from tests.store.disks import Faults, PowerLoss
from tests.store.interrupts import interrupted
from tests.store.naive_labels import PAID, sparse_episode

TEXT = '=HYPERLINK("x") <b>Empiler\nles cubes é 積\ud800'


@pytest.fixture
def replay(tmp_path):
    replay = lr.ExperienceReplay(tmp_path / "replay", 100)
    for tag in range(3):
        replay.extend(sparse_episode(tag, 5, success=tag == 0), task="lift")
    return replay


def tasks_of(replay):
    return [episode["task"] for episode in replay.episodes()]


def test_tasks_and_values_are_kept_once_and_travel_with_an_episode(tmp_path):
    replay = lr.ExperienceReplay(tmp_path / "a", 100)
    replay.extend(make_episode(0, 3))
    assert replay.tasks == [] and "task_index" not in replay.sample(2)
    start = torch.arange(6.0).reshape(2, 3)
    replay.extend(make_episode(1, 4), task=TEXT, per_episode={"start": start, "scene": TEXT, "seed": 2**40})
    replay.extend(make_episode(2, 2).set_non_tensor("task", np.int64(3)))
    other = lr.ExperienceReplay(tmp_path / "b", 100)
    for episode in reversed(replay.episodes()):
        assert wire.decode_episode(wire.encode_episode(episode)).write_to(other, None)
    (again := lr.ExperienceReplay(tmp_path / "c", 100)).extend(other.episodes()[1])

    assert (replay.tasks, other.tasks, tasks_of(other)) == ([TEXT, 3], [3, TEXT], [3, TEXT, None])
    assert replay["task_index"].tolist() == [-1] * 3 + [0] * 4 + [1] * 2 and again.schema == replay.schema
    for values in (replay.labels(1).per_episode, again.labels(0).per_episode):
        assert (values["start"].tolist(), values["scene"], values["seed"]) == (start.tolist(), TEXT, 2**40)
    assert len(replay.view(task=[TEXT, 3])) == 6 and len(replay.view(task=3)) == 2


def test_each_env_of_a_batch_has_its_own_task_and_a_tensor_called_task_is_a_column(tmp_path):
    replay = lr.ExperienceReplay(tmp_path / "a", 100)
    steps = torch.stack([make_episode(tag, 3).set_non_tensor("task", task) for tag, task in enumerate("ab")])
    for time in range(3):
        replay.add(steps[:, time])
    replay.extend(torch.cat(list(steps)))
    assert tasks_of(replay) == list("abab")
    (plain := lr.ExperienceReplay(tmp_path / "b", 100)).extend(make_episode(0, 3).set("task", torch.arange(3)))
    assert plain.tasks == [] and plain["task"].tolist() == [0, 1, 2]


def test_a_buffer_that_was_filled_with_anothers_steps_takes_episodes_without_a_task(replay, tmp_path):
    online = lr.ExperienceReplay(tmp_path / "online", 100)
    online.extend(replay[:])
    online.extend(make_episode(3, 2))
    assert online["task_index"].tolist() == [0] * 15 + [-1] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": 1.5}, "sentence or a whole number"),
        ({"task": True}, "sentence or a whole number"),
        ({"per_episode": [1]}, "must be a dict"),
        ({"per_episode": {"a": {"b": 1}}}, "'per_episode.a' must be text or an array"),
        ({"steps": torch.arange(3)}, "'per_episode.a' changes within an episode"),
    ],
)
def test_a_bad_task_or_value_is_refused(replay, options, message):
    episode = make_episode(0, 3)
    if "steps" in options:
        episode["per_episode", "a"], options = options["steps"], {}
    with pytest.raises(lr.LeRobotRLError, match=message):
        replay.extend(episode, **options)
    assert replay.episodes_written == 3


def test_a_mistyped_task_is_refused_unless_it_may_yet_be_written(replay, caplog):
    with pytest.raises(lr.LeRobotRLError, match="Did you mean 'lift'"):
        lr.load_dataset(replay.root).view(task="Lift")
    view = replay.view(task="stack")
    replay.extend(make_episode(3, 2), task="stack")
    assert len(view) == 2 and "has the task 'stack' yet" in caplog.text


def test_an_unfinished_episode_keeps_its_task_through_a_kill(tmp_path, saving_every_step):
    replay = lr.ExperienceReplay(tmp_path / "a", 100)
    for time, step in enumerate(make_episode(0, 6)[:5]):
        replay.add(step, task=["first", None, "second"][min(time, 2)], per_episode={"seed": 7} if not time else None)
    survivor = lr.ExperienceReplay(shutil.copytree(replay.root, tmp_path / "b"), 100)
    assert (len(survivor), survivor.labels(0).task, survivor.labels(0).per_episode) == (4, "second", {"seed": 7})


@pytest.mark.parametrize(
    ("rewards", "success", "expected"),
    [
        ([0, 0, 0, 0], True, [0, 0, 0, PAID]),  # as the buffer's other successes are paid
        ([0, 0, 2, 2], False, [0, 0, 0, 0]),
        ([0, 2, 0, 0], True, [0, 2, 0, 2]),
        ([-1, -1, 0, 0], False, [-1, -1, -1, -1]),
        ([0, 0, 0, -3], False, [0, 0, 0, -3]),
        ([0.1, 0.2, 0.3, 0.4], True, [0.1, 0.2, 0.3, 0.4]),
        ([1, 1, 1, 1], False, [1, 1, 1, 1]),
    ],
)
def test_a_verdict_changes_sparse_rewards_only(replay, caplog, rewards, success, expected):
    replay.extend(make_episode(3, 4).set(("next", "reward"), torch.tensor(rewards).float()))
    replay.edit(-1, success=success)
    assert replay.episodes()[-1]["next", "reward"][:, 0].tolist() == pytest.approx(expected)
    assert ("not sparse" in caplog.text) == (rewards[0] > 0)


def test_a_success_pays_one_more_than_other_steps_where_none_shows_what(tmp_path):
    replay = lr.ExperienceReplay(tmp_path, 100)
    for ordinary in (0.0, -1.0):
        replay.extend(make_episode(0, 2).set(("next", "reward"), torch.full((2,), ordinary)))
    replay.edit(torch.arange(2), success=True)
    assert replay["next", "reward"][:, 0].tolist() == [0, 1, -1, 0]


@pytest.mark.parametrize(
    ("episodes", "changes", "message"),
    [
        (3, {"drop": True}, "no episode 3 .* episodes 0 to 2"),
        ([0, -4], {"drop": True}, "no episode -4"),
        ("1", {"drop": True}, "named by their numbers"),
        (1, {}, "Say what to change"),
        (1, {"success": "no"}, "true or false"),
        (1, {"keep": [1, 2]}, "steps in a row"),
        (1, {"keep": range(0, 4, 2)}, "steps in a row"),
        (1, {"keep": range(2, 9)}, "has the steps 0 to 4"),
        (1, {"keep": slice(3, -3)}, "To keep none, drop it"),
        (1, {"reward": 1e60}, "finite number"),
    ],
)
def test_a_bad_edit_changes_nothing(replay, episodes, changes, message):
    before = (replay.root / log.LOG).read_bytes()
    with pytest.raises(lr.LeRobotRLError, match=message):
        replay.edit(episodes, **changes)
    with pytest.raises(lr.LeRobotRLError, match="no edit to undo"):
        replay.undo()
    assert (replay.root / log.LOG).read_bytes() == before


def edit_elsewhere(folder):
    lr.load_dataset(folder).edit([0, 2], drop=True)


def test_another_process_edits_while_this_one_writes_and_learns(tmp_path):
    replay = lr.ExperienceReplay(tmp_path, 100, batch_size=50, prefetch=2, sampler=lr.PrioritizedSampler())
    for tag in range(3):
        replay.extend(make_episode(tag, 5))
    batch, state = replay.sample(), replay.state_dict()
    (editor := processes.Process(target=edit_elsewhere, args=(tmp_path,))).start()
    editor.join()
    replay.update_priority(batch["index"], 9.0)
    assert set(replay.sample()["episode"].tolist()) == {1}
    replay.load_state_dict(state)  # a checkpoint from before the edit
    assert set(replay.sample()["episode"].tolist()) == {1}
    assert replay.undo() == [0, 2] and len(replay) == 15


def test_only_the_edited_episode_is_derived_again_and_only_if_the_function_can_tell(replay):
    calls = []

    def counting(key):
        return lambda episode: calls.append((key, int(episode["episode"][0]))) or episode[key].float()

    replay.derive("of_action", counting("action"), producer="v1")
    replay.derive("of_reward", counting(("next", "reward")), producer="v1")
    calls.clear()
    replay.edit(1, success=True)
    replay.edit(2, drop=True)
    assert replay["of_reward"].sum() == 2 * PAID and calls == [(("next", "reward"), 1)]
    replay.edit(0, success=False)
    with pytest.raises(lr.LeRobotRLError, match="not stored for episode 0 as it is now"):
        lr.ExperienceReplay(replay.root).derive("of_reward", producer="v1")


def test_power_loss_leaves_each_task_with_its_episode_and_each_edit_whole(tmp_path):
    replay = lr.ExperienceReplay(tmp_path / "replay", 100)
    replay.extend(make_episode(0, 2))
    states = [[(None, 2)], [("a", 1)], [("a", 1), ("b", 3)], [(None, 2), ("b", 3)]]
    steps = [lambda: replay.edit(0, task="a", keep=range(1)), lambda: replay.extend(make_episode(1, 3), task="b")]
    with PowerLoss(replay.root, 0, cuts=2) as disk:
        for done, step in enumerate([*steps, replay.undo], 1):
            step()
            disk.promise(done)
    for folder, promised in disk.folders(tmp_path / "outcomes"):
        with lr.ExperienceReplay(folder, 100) as survivor:
            found = [(episode["task"] if survivor.tasks else None, len(episode)) for episode in survivor.episodes()]
            assert found in states[promised : promised + 2]
            survivor.extend(make_episode(2, 2))  # which must not get the task of one that was lost
            assert survivor.labels(-1).task is None


@pytest.mark.parametrize("nth", range(4))
def test_an_edit_that_meets_a_full_disk_can_be_repeated(replay, monkeypatch, nth):
    Faults(monkeypatch, nth)
    with pytest.raises(lr.LeRobotRLError, match="Cannot write"):
        replay.edit([0, 1], drop=True)
    assert len(lr.ExperienceReplay(replay.root)) == len(replay) == 15
    replay.edit([0, 1], drop=True)
    assert len(lr.ExperienceReplay(replay.root)) == 5 and replay.undo() == [0, 1] and len(replay) == 15


def test_an_interrupt_while_following_the_labels_does_no_harm(replay, no_syncs):
    def interrupt():
        raise KeyboardInterrupt

    reader = lr.ExperienceReplay(replay.root, read_only=True)
    for nth in range(1000):
        replay.edit(1, task=nth, keep=range(nth % 5 + 1))
        try:
            with interrupted(nth, interrupt):
                reader.sample(1)
            break
        except KeyboardInterrupt:
            assert reader.tasks == replay.tasks
            assert_same(reader[:], replay[:])
    assert 20 < nth < 999


@pytest.mark.parametrize("damage", ["cut", "flipped", "no log", "no head", "zeroed head"])
def test_damaged_labels_are_refused_and_repaired(replay, tmp_path, damage):
    replay.edit(0, drop=True)
    replay.edit(1, keep=range(2))
    folder = shutil.copytree(replay.root, tmp_path / "damaged")
    path = folder / (log.HEAD if "head" in damage else log.LOG)
    content = path.read_bytes()
    changed = {"cut": content[:-3], "flipped": content.replace(b'"stop":2', b'"stop":3'), "zeroed head": bytes(16)}
    path.write_bytes(changed[damage]) if damage in changed else path.unlink()
    for use in (lr.ExperienceReplay, lambda folder: lr.convert(folder, tmp_path / "copy")):
        with pytest.raises(lr.LeRobotRLError, match="labels of .* are damaged.*lerobot-rl repair"):
            use(folder)
    assert "labels are damaged" in str(lr.repair(folder, tmp_path / "repaired"))
    assert len(lr.load_dataset(tmp_path / "repaired")) == (7 if "head" in damage else 15 if "log" in damage else 10)


@pytest.mark.parametrize("version", [1, 2])
def test_released_buffers_can_be_edited_and_then_keep_older_readers_out(tmp_path, version):
    folder = shutil.copytree(FIXTURES / f"buffer_v{version}", tmp_path / "buffer")
    replay = lr.ExperienceReplay(folder, read_only=True)
    last = replay.episodes()[-1]
    with pytest.raises(lr.LeRobotRLError):
        replay.edit(-1, keep=range(999))
    assert "needs" not in json.loads((folder / "buffer.json").read_text())
    replay.edit(-1, keep=slice(-1))
    manifest = json.loads((folder / "buffer.json").read_text())
    assert (manifest["version"], manifest["needs"]) == (2, ["labels"])
    reopened = lr.ExperienceReplay(folder)
    assert_same(reopened.episodes()[-1]["next", "observation"], last["next", "observation"][:-1])
    assert reopened.verify() == [] and (folder / "schema_copy.json").exists()


def test_labels_of_version_1_open_whole(tmp_path):
    folder = shutil.copytree(FIXTURES / "labels_v1", tmp_path / "buffer")
    replay = lr.ExperienceReplay(folder, 100)
    replay.derive("paid", lambda episode: episode["next", "reward"].cumsum(0), producer="v1")
    assert replay.tasks == ["lift", 7, "stack", "unfinished"] and tasks_of(replay) == ["lift", "stack", "unfinished"]
    assert replay.labels(0)[:5] == ("lift", False, None, False, None)
    assert replay.labels(0).per_episode["start"].tolist() == [1.5, 2.5] and replay.labels(1).dropped
    assert replay.labels(2)[:5] == ("stack", True, PAID, False, range(1, 3))
    assert replay["paid"][:, 0].tolist() == [0, 0, 0, 0, 0, PAID, 0, 0]
    assert replay.undo() == [2] and replay.undo() == [1] and len(replay) == 14

    entries = [("format", {"format": log.FORMAT, "version": 2})]
    with log.appending(folder) as labels:
        labels.append(entries)
    with pytest.raises(lr.LeRobotRLError, match="format version 2.*Upgrade"):
        lr.ExperienceReplay(folder)
