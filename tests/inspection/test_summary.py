"""`inspect` reads a source without importing it, and still shows the table that the loaded dataset has."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import lerobot_rl as lr
from lerobot_rl.cli.main import main
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.inspection.summary import summarise
from lerobot_rl.spec.episode import ACTION, STATE
from lerobot_rl.testing import spoiling
from lerobot_rl.testing.spoiling import reaches, spoiled

CAMERA = ("observation", "top")


def save(path, episodes, rewards=True):
    def entry(number, rows):
        succeeds = (np.arange(len(rows[ACTION])) == len(rows[ACTION]) - 2) & (number % 3 == 0)
        seen = {"state": rows[STATE], "top": rows[CAMERA].transpose(0, 2, 3, 1)}
        outcomes = {"rewards": succeeds * 1.0, "success": succeeds} if rewards else {}
        return {"observations": seen, "actions": rows[ACTION], "task": f"task {number % 2}"} | outcomes

    path.write_bytes(pickle.dumps([entry(number, rows) for number, rows in enumerate(episodes)]))
    return path


@pytest.fixture
def episodes():
    episodes = reaches(24, length=30, camera=True)
    for number, fault in {4: spoiling.noisy(0.2), 9: spoiling.darkened(0.5)}.items():
        episodes = list(spoiled(episodes, [number], fault, is_velocity=False))
    episodes[11] = episodes[6]
    return episodes


@pytest.fixture
def inspect(capsys):
    def run(path):
        assert main(["inspect", str(path), "action_bound=9"]) == 0
        return " ".join(capsys.readouterr().out.split())

    return run


@pytest.mark.parametrize("rewards", [True, False])
def test_its_table_is_that_of_the_loaded_dataset(tmp_path, episodes, rewards):
    source = save(tmp_path / "demos.pkl", episodes, rewards)
    table = summarise("demos", [source], ImportOptions(), 9).table
    assert table["flags"][[4, 9, 11]].tolist() == [["jerky"], ["black"], ["duplicate"]]
    pd.testing.assert_frame_equal(table, lr.load_dataset(source).table())


def test_it_says_which_episodes_are_flagged_and_why_until_they_are_dropped(tmp_path, episodes, inspect):
    source = save(tmp_path / "demos.pkl", episodes, rewards=False)
    text = inspect(source)
    assert "success no episode is judged" in text
    assert "Flags jerky 1 (4) black 1 (9) duplicate 1 (11) episode 4 jerky: the action shakes" in text
    demos = lr.load_dataset(source)
    demos.edit("flagged", drop=True)
    demos.edit([0, 1], success=True)
    demos.edit(2, success=False)
    text = inspect(source)
    assert "Flags none" in text and "66.7% of 3 judged episodes; 18 unjudged" in text


def test_an_episode_with_a_nan_is_an_outlier_until_it_is_dropped(tmp_path, episodes, inspect):
    episodes[1][ACTION][7, 0] = np.nan
    source = save(tmp_path / "demos.pkl", episodes[:2])
    assert "episode 1 outlier: 'actions' is not finite at step 7" in inspect(source)
    assert main(["edit", str(source), "drop=[1]"]) == 0
    text = inspect(source)
    assert "Flags none Warnings none" in text and "match no episode" not in text


def test_the_command_does_not_wait_for_torchrl():
    script = "import sys; from lerobot_rl.cli.main import main; "
    script += "assert main(['inspect', 'so101_lift']) == 0; assert 'tensordict' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
