"""The notebooks run in a real kernel, print no warning, and show what their text says they do."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"


def execute(notebook, folder):
    """The HTML that it displays."""
    if isinstance(notebook, str):
        notebook = nbformat.read(EXAMPLES / f"{notebook}.ipynb", 4)
    NotebookClient(notebook, timeout=600, kernel_name="python3", resources={"metadata": {"path": folder}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert not [output.text for output in outputs if "Warning" in output.get("text", "")]
    return [output.data["text/html"] for output in outputs if "text/html" in output.get("data", {})]


def success(html):
    return int(re.search(r"(\d+)% success", html)[1])


def test_every_notebook_is_run_here():
    assert all(f'execute("{path.stem}"' in Path(__file__).read_text() for path in EXAMPLES.glob("*.ipynb"))


def test_looking_and_sampling(tmp_path):
    dataset, episode, view = execute("1_look_and_sample", tmp_path)
    assert "2,098 steps in 100 episodes" in dataset and "100% of episodes" in dataset
    assert "Episode 0: 21 steps, return 1, terminated, success" in episode
    assert "in 10 episodes" in view


def test_offline_to_online(tmp_path):
    _, replay, scores, episode = execute("2_offline_to_online", tmp_path)
    assert "in 20 episodes" in replay
    assert success(scores) >= 50 and scores.count("<video") == 2
    assert (episode.count("<video"), episode.count("<img")) == (1, 3)


def test_bringing_your_own(tmp_path):
    dataset, scores = execute("3_bring_your_own", tmp_path)
    assert "in 10 episodes" in dataset
    assert success(scores) >= 70


def test_cells_that_open_a_buffer_or_an_env_can_be_run_again(tmp_path):
    cell = """
import lerobot_rl as lr
env = lr.make_env("so101_lift", cameras=True, image_size=16)
replay = lr.ExperienceReplay("online", capacity=100)
replay.extend(next(lr.rollout(env, max_steps=3)))
assert replay[:]["observation", "front"].float().std() > 5
replay
"""
    cells = [cell, cell, "import shutil; shutil.rmtree('online')", cell]
    shown = execute(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells))), tmp_path)
    assert [re.search(r"(\d+) steps in", html)[1] for html in shown] == ["3", "6", "3"]
