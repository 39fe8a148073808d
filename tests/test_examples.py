"""The notebooks run in a real kernel, print no warning, and show what their text says they do."""

import re
from pathlib import Path

import nbformat
import pytest

from tests.notebooks import EXAMPLES, as_stored, run

pytestmark = pytest.mark.slow


def execute(notebook, folder, then=""):
    """The HTML that it displays. `then` is the code of one more cell, which can check the notebook's variables."""
    if isinstance(notebook, str):
        notebook = nbformat.read(EXAMPLES / f"{notebook}.ipynb", 4)
    notebook.cells.append(nbformat.v4.new_code_cell(then))
    run(notebook, folder)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert not [output.text for output in outputs if "Warning" in output.get("text", "")]
    return [output.data["text/html"] for output in outputs if "text/html" in output.get("data", {})]


def success(html):
    return int(re.search(r"(\d+)% success", html)[1])


def test_every_notebook_is_run_here():
    assert all(f'execute("{path.stem}"' in Path(__file__).read_text() for path in EXAMPLES.glob("*.ipynb"))


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.ipynb")), ids=lambda path: path.stem)
def test_the_stored_outputs_are_small_pictures_without_this_machines_paths(path):
    """`python -m tests.notebooks` renews them."""
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert any("image/png" in output.get("data", {}) for cell in cells for output in cell.outputs)
    assert not re.findall(r"<video|/(?:tmp|home|root|Users|var)/\w+[/.]", path.read_text())
    assert path.stat().st_size < 300_000


def test_looking_and_sampling(tmp_path):
    dataset, episode, table, view, trained = execute("1_look_and_sample", tmp_path)
    assert "2,098 steps in 100 episodes" in dataset and "100.0% of episodes" in dataset
    assert "Episode 0: 21 steps, return 1, terminated, success" in episode
    assert table.count("<td>success</td>") == 5 and "<th>flags</th>" in table
    assert "in 10 episodes" in view
    assert "bc, 500 updates" in trained and success(trained) >= 50


def test_offline_to_online(tmp_path):
    values_rise = """
for values in run.agent.value(episode), run.agent.q(episode):
    assert values[-1] > values[0] + 0.3
"""
    offline, online, replay, episode = execute("2_offline_to_online", tmp_path, values_rise)
    assert "iql, 1,000 updates" in offline and "iql, 1,500 updates" in online
    assert 500 <= int(re.search(r"(\d+) steps in", replay)[1]) < 600
    assert success(online) >= 50 and online.count("<video") == 1
    assert (episode.count("<video"), episode.count("<img")) == (1, 3)
    stored = as_stored(nbformat.v4.new_output("display_data", {"text/html": episode}))
    kinds = [kind for output in stored for kind in output.data if kind != "text/html"]
    assert kinds == ["image/jpeg", "image/jpeg", "image/jpeg", "image/png"]  # the video, each camera, the plots


def test_bringing_your_own(tmp_path):
    dataset, scores, of_a_batch = execute("3_bring_your_own", tmp_path, "assert envs.batch_size == (16,)")
    assert "in 10 episodes" in dataset
    assert success(scores) >= 70
    assert success(of_a_batch) >= 70 and "in 48 episodes" in of_a_batch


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
