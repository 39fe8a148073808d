"""The values that the review page plots along an episode."""

import base64
import contextlib

import numpy as np
import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.console.episodes import ReviewedEpisodes
from lerobot_rl.console.review import viewing
from lerobot_rl.testing.console import Command
from lerobot_rl.testing.envs import Reach, random_play
from tests.console.test_review import Client


def plotted(details):
    plots = [plot for plot in details["plots"] if plot["name"] == "values"]
    return np.array([np.frombuffer(base64.b64decode(line), "<f4") for plot in plots for line in plot["lines"]]).T


@pytest.mark.parametrize(
    ("name", "settings"),
    [("iql", {"history": 2, "resize": 12}), ("calql", {}), ("fql", {"chunk": 2}), ("tdmpc2", {}), ("residual", {})],
)
def test_each_kept_step_has_the_agents_values(tmp_path, name, settings):
    env = lr.make_env(Reach, camera=True)
    data = random_play(tmp_path / "data", env, 3)
    if name == "residual":
        settings = {"init_from": lr.make_agent("bc", env, data, hidden=[8]), "bound": 1.0}
    agent = lr.make_agent(name, env, data, hidden=[8], **settings, **({} if name == "residual" else {"shift": 0}))
    agent.update(agent.view(data).sample(8))
    data.edit(0, drop=True)
    data.edit(2, keep=range(1, 3))
    kept = agent.view(data)[-2:]
    expected = torch.cat([agent.value(kept), agent.q(kept)], 1).cpu()
    if name != "residual":
        agent.sampling["transform"] = lr.RandomShift(4)

    episodes = ReviewedEpisodes(data, agent)
    values = plotted(episodes.details(2))
    np.testing.assert_allclose(values[1:3], expected, atol=1e-5)
    assert np.isnan(np.delete(values, [1, 2], 0)).all()
    assert not len(plotted(episodes.details(0)))
    data.undo()
    assert np.isfinite(plotted(episodes.details(2))).all()


def test_an_agent_without_critics_or_for_other_data_is_refused(tmp_path):
    data = random_play(tmp_path, lr.make_env(Reach), 2)
    other = lr.make_agent("sac", lr.make_env("Pendulum-v1"))
    for agent, message in ((lr.make_agent("bc", dataset=data), "no critics"), (other, "does not fit")):
        with pytest.raises(lr.LeRobotRLError, match=message), viewing(tmp_path, agent=agent):
            pass
    assert "does not fit" in ReviewedEpisodes(data, other).details(0)["note"]  # as in a run whose episodes come later


@pytest.mark.slow
def test_the_command_takes_a_checkpoint(tmp_path):
    env = lr.make_env(Reach)
    data = random_play(tmp_path / "data", env, 2)
    agent = lr.make_agent("rebrac", env, data, hidden=[8])
    saved = lr.save_agent(agent, tmp_path / "saved")
    with contextlib.closing(Command("view", data.root, f"checkpoint={saved}")) as command:
        page = Client(command.address)
        while page.listing["is_importing"]:
            page.refresh()
        values = plotted(page.ask("/episodes/0"))
    np.testing.assert_allclose(values[:, 1:], agent.q(data.episodes()[0]).cpu(), atol=1e-5)
