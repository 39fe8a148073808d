"""Minari's local datasets, by their ids."""

import json
import shutil

import gymnasium
import numpy as np
import pytest

import lerobot_rl as lr
from tests.layouts import save_hdf5
from tests.paths import FIXTURES

ID = "classic/pendulum/random-v0"


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    return tmp_path / "minari"


def write(home, observations=None, **spec):
    random = np.random.default_rng(0)
    episode = {"observations": observations or random.random((6, 3)), "actions": random.random((5, 1))}
    episode |= {"rewards": -np.ones(5), "terminations": np.zeros(5, bool), "truncations": np.arange(5) == 4}
    folder = home / ID / "data"
    folder.mkdir(parents=True)
    save_hdf5(folder / "main_data.hdf5", {"episode_0": episode, "episode_1": episode})
    env = json.loads(gymnasium.spec("Pendulum-v1").to_json()) | {"kwargs": {"g": 9.0}, "max_episode_steps": 5} | spec
    about = {"env_spec": json.dumps(env), "ref_min_score": -100.0, "ref_max_score": 0.0}
    (folder / "metadata.json").write_text(json.dumps(about))
    return folder


def test_an_id_loads_with_its_env_and_reference_returns(home):
    folder = write(home)
    dataset = lr.load_dataset(ID)
    assert len(dataset) == 10
    assert dataset.metadata["env"] == {"id": "Pendulum-v1", "package": "gymnasium", "options": {"g": 9}, "max_steps": 5}
    assert dataset.metadata["reference_returns"] == [-100, 0]
    (folder / "metadata.json").write_text('{"ref_min_score": 1, "ref_max_score": 2}')
    assert lr.load_dataset(ID).metadata["reference_returns"] == [1, 2]


def test_a_dataset_of_arrow_files_loads_by_its_id(home):
    shutil.copytree(FIXTURES / "libraries/minari-0.5.4/tuple_arrow-v0", home / "tuple_arrow-v0")
    assert len(lr.load_dataset("tuple_arrow-v0")) == 29


def test_an_id_that_is_not_there_says_how_to_get_it(home):
    with pytest.raises(lr.LeRobotRLError, match="`minari download D4RL/pen/human-v2`"):
        lr.load_dataset("D4RL/pen/human-v2")


def test_training_is_scored_in_the_datasets_env_against_its_references(home, tmp_path):
    write(home)
    run = lr.train("bc", dataset=ID, output_dir=tmp_path / "run", offline_steps=2, eval={"episodes": 1, "videos": 0})
    assert run.scores["episodes"][0]["steps"] == 5
    assert run.scores["normalized_score"] == pytest.approx(100 + run.scores["avg_sum_reward"])
    assert json.loads((tmp_path / "run/eval.json").read_text())["env"]["g"] == 9


@pytest.mark.parametrize(
    "spec", [{"id": "os:Pendulum-v1"}, {"kwargs": {"xml_file": "/a/b.xml"}}, {"additional_wrappers": [{"name": "A"}]}]
)
def test_an_env_that_needs_a_module_a_file_or_a_wrapper_is_not_taken(home, spec):
    write(home, **spec)
    assert "env" not in lr.load_dataset(ID).metadata


def test_a_tuple_observation_is_one_state_in_the_order_of_its_parts(home):
    write(home, observations={f"_index_{part}": np.arange(6) + part for part in range(11)})
    assert lr.load_dataset(ID)[0]["observation"].to_dict()["state"].tolist() == list(range(11))
