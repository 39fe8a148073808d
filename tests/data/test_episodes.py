"""What holds for a whole episode: its task, its values, its success; and short ones that are read many at a time."""

import gymnasium
import numpy as np
import pytest
from tensordict import TensorDict

import lerobot_rl as lr
from lerobot_rl.data.episodes import read_episodes
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.testing.episodes import assert_same
from tests.layouts import flat, outline, report, rows, unpaired

TERMINAL, SHORTENED = (3, "terminated"), (2, "truncated")


def tasks_of(dataset):
    return [dataset.labels(number).task for number in range(dataset.num_episodes)]


@pytest.mark.parametrize(
    "give",
    [
        lambda task: {"task": task},
        lambda task: {"Language Instruction": np.array([task.encode()] * 3), "task_id": 4},
        lambda task: {"infos": [{"task": task}] * 3},
        lambda task: {"observations": {"state": np.eye(4), "mission": [task] * 4}, "next_observations": None},
    ],
)
def test_a_sentence_is_found_wherever_it_is_given(load, give):
    assert tasks_of(load([flat(3, **give(task)) for task in ("left", "à droite")])) == ["left", "à droite"]


def test_a_saved_tensordict_gives_its_sentence(load):
    assert load(TensorDict(flat(), [6]).set_non_tensor("task", "lift")).tasks == ["lift"]


def test_ids_stay_numbers_and_any_key_can_be_named_the_task(load):
    assert tasks_of(load(flat(dones=rows(2, 5), task_id=np.arange(6) // 3 + 7))) == [7, 8]
    assert tasks_of(load([flat(goal=name) for name in "ab"], keys={"goal": "task"})) == ["a", "b"]
    changing = load(flat(task=list("aaabbb")))
    assert tasks_of(changing) == ["a"]
    assert "episodes in which 'task' changes, given its first value: 1" in report(changing)
    assert load(flat(task=np.ones((6, 4)))).tasks == []


def test_a_number_for_each_step_that_is_kept_as_task_stays_a_column(load):
    assert load(flat(task=np.arange(6)), keys={"task": "task"})[:]["task"].tolist() == list(range(6))


def test_values_of_whole_episodes_are_kept_when_asked_for_and_travel_on(load, tmp_path):
    dataset = load(
        [flat(start=np.full(4, n), scene=f"s{n}", task="t") for n in range(2)],
        keys={"start": "start", "scene": "scene"},
    )
    for replay in (dataset, lr.load_dataset(dataset.root, episodes=[0, 1])):
        values = replay.labels(1).per_episode
        assert (values["start"].tolist(), values["scene"], replay.tasks) == ([1] * 4, "s1", ["t"])


@pytest.mark.parametrize(
    ("rewards", "expected"), [(None, [0, 0, 1] * 2), (rows(5), [0, 0, 1] * 2), (np.full(6, 0.5), [0.5] * 6)]
)
def test_one_option_says_that_every_episode_is_a_success(load, rewards, expected):
    dataset = load(unpaired(dones=None, rewards=rewards, episode=np.arange(6) // 3), success=True)
    assert outline(dataset) == [TERMINAL, TERMINAL]
    assert dataset[:]["next", "success"][:, 0].tolist() == rows(2, 5).tolist()
    assert dataset[:]["next", "reward"][:, 0].tolist() == expected


@pytest.mark.parametrize(
    ("changes", "options", "expected"),
    [
        ({}, {}, [TERMINAL, SHORTENED]),
        ({"dones": None, "episode": np.arange(6) // 3}, {}, [TERMINAL, SHORTENED]),
        ({}, {"ends": "truncated"}, [SHORTENED, SHORTENED]),
        ({"timeouts": rows(2, 5)}, {}, [SHORTENED, SHORTENED]),
        ({"rewards": np.ones(6)}, {}, [SHORTENED, SHORTENED]),
        ({"rewards": [0, 0, 1, 0, 0.5, 0]}, {}, [SHORTENED, SHORTENED]),
    ],
)
def test_a_rewarded_end_in_zero_or_one_data_is_a_terminal(load, changes, options, expected):
    assert outline(load(unpaired(dones=rows(2, 5), rewards=rows(2)) | changes, **options)) == expected


def vector_log(mode, envs=2):
    env = gymnasium.make_vec("Pendulum-v1", envs, "sync", {"autoreset_mode": mode}, max_episode_steps=6)
    seen, steps = env.reset(seed=0)[0], []
    for _ in range(28):
        after, reward, terminated, truncated, _ = env.step(action := np.ones((envs, 1), "f4"))
        steps.append(
            {
                "obs": seen,
                "action": action,
                "reward": reward,
                "next_obs": after,
                "terminated": terminated,
                "truncated": truncated,
            }
        )
        seen = after
    return {key: np.array([step[key] for step in steps]) for key in steps[0]}


@pytest.mark.parametrize("sparse", [False, True])
def test_the_row_of_an_autoreset_is_left_out_and_counted(load, sparse):
    table = vector_log("NextStep")
    dataset = load(table | {"reward": table["reward"] * (not sparse)})
    assert outline(dataset) == [(6, "truncated")] * 8
    assert np.array_equal(dataset.episodes()[1]["next", "observation", "state"], table["next_obs"][7:13, 0])
    assert "only reset itself, left out (autoreset=False keeps them): 8" in report(dataset)
    assert len(load(table, autoreset=False)) == 56


def test_without_next_observations_the_row_of_an_autoreset_gives_the_final_one(load):
    table = {key: column[:, 0] for key, column in vector_log("NextStep").items()}
    assert_same(load({key: table[key] for key in table if key != "next_obs"})[:], load(table)[:])


def test_a_true_first_step_without_reward_is_kept(load):
    table = vector_log("SameStep")
    table["reward"][6::6] = 0
    assert len(load(table)) == 56
    unclear = flat(dones=rows(2, 5), rewards=np.zeros(6))
    assert "may only be the env's reset, kept (autoreset=True leaves them out): 1" in report(load(unclear))
    assert [len(load(unclear, autoreset=asked)) for asked in (None, True)] == [6, 5]


def short_episodes(random, finals, pixels):
    for number in range(40):
        length = int(random.integers(1, 5))
        seen = (
            random.integers(256, size=(length + 1, 4, 4, 3), dtype="u1") if pixels else random.random((length + 1, 2))
        )
        episode = {"obs": seen if finals == "row" else seen[:-1], "actions": random.random((length, 2))}
        episode |= {"next_obs": seen[1:]} if finals == "next" else {}
        episode |= {"rewards": random.random(length + (finals == "row")), "success": bool(random.integers(2))}
        yield episode | {"dones": rows(length - 1, length=length) & (number % 7 > 0), "task": f"task {number % 3}"}


@pytest.mark.parametrize("pixels", [False, True])
@pytest.mark.parametrize("finals", ["next", "row", None])
def test_short_episodes_come_out_the_same_together_as_one_by_one(load, tmp_path, monkeypatch, finals, pixels):
    episodes, options = list(short_episodes(np.random.default_rng(0), finals, pixels)), {"drop": [3, 20]}
    together = load(episodes, **options)
    assert len(list(read_episodes([tmp_path / "data.pkl"], ImportOptions.of(**options)).groups())) == 3
    monkeypatch.setattr("lerobot_rl.data.readers.joining.FEWEST", 99)
    alone = load(episodes, "other.pkl", **options)
    assert_same(together[:], alone[:])
    assert tasks_of(together) == tasks_of(alone)
    assert sorted(together.metadata["import"]) == sorted(alone.metadata["import"])
    assert lr.ExperienceReplay(together.root, read_only=True).verify() == []


def test_an_odd_episode_among_many_is_still_read_on_its_own(load):
    episodes = [unpaired(3) for _ in range(40)]
    episodes[7]["dones"] = rows(0, 2, length=3)
    assert load(episodes, ends="terminated").num_episodes == 41
    episodes[9]["rewards"] = np.array([0, np.nan, 0])
    with pytest.raises(lr.LeRobotRLError, match="trajectory 9: 'rewards' is not finite at step 1"):
        load(episodes)
