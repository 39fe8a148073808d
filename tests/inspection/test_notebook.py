"""What Jupyter shows of buffers, episodes and scores."""

import base64
import json
import re

import imageio.v3 as imageio
import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.inspection import notebook, pictures
from lerobot_rl.testing.episodes import make_episode


def frames_in(html, folder):
    (path := folder / "shown.mp4").write_bytes(base64.b64decode(re.search(r'video/mp4;base64,([^"]+)', html)[1]))
    return len(imageio.imread(path, plugin="pyav"))


def test_a_buffer_summarises_what_is_stored_after_the_ring_has_wrapped(tmp_path):
    replay = lr.ExperienceReplay(tmp_path / "<b>", 12)
    assert "0 steps in 0 episodes" in replay._repr_html_()
    for tag, length in enumerate([8, 4, 6]):
        replay.extend(make_episode(tag, length, success=tag == 2, takeover=[0, 1, 2] * (tag == 1)))
    html = replay._repr_html_()
    assert "mean 5, from 4 to 6" in html  # steps, without the episode that has lost its start
    assert "from 4.75 to 13.88" in html  # returns
    assert "33.3% of episodes" in html and "30% of steps" in html
    assert ">return<" in html and ">return<" not in replay.view("intervention")._repr_html_()
    assert html.count("<img") == 2 and "uint8 [3, 5, 7]" in html
    assert "&lt;b&gt;" in html
    assert "mean 6, from 6 to 6" in replay.view("success")._repr_html_()


def test_a_buffer_shows_its_table_with_the_flagged_first_and_no_unjudged_failure(monkeypatch):
    replay = lr.ExperienceReplay(None, 100)
    for tag in (0, 1, 2, 1):
        replay.extend(make_episode(tag, 6, image=False).exclude(("next", "reward")), task="<b>")
    replay.edit(0, success=True)
    text = re.sub("<.*?>", " ", replay._repr_html_())
    assert "100.0% of 1 judged episodes; 3 unjudged" in text and "&lt;b&gt;" in text
    assert re.search(r"duplicate +1 \(3\).* why +3 +6 .*it repeats episode 1 +0 +6 ", text)
    monkeypatch.setattr(notebook, "TABULATED_STEPS", 10)
    assert "duplicate" not in replay._repr_html_()


def test_a_large_buffer_is_summarised_by_its_newest_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(notebook, "SUMMARISED_STEPS", 5)
    replay = lr.ExperienceReplay(tmp_path, 100)
    for length in (9, 5):
        replay.extend(make_episode(0, length, image=False).exclude(("next", "reward")))
    assert re.search("the newest 5 steps.*mean 5, from 5 to 5", replay._repr_html_())


@pytest.mark.parametrize(("length", "frames"), [(1, 2), (9, 10), (1300, 435)])
def test_an_episode_has_a_video_of_bounded_length(tmp_path, length, frames):
    html = notebook.episode_html(make_episode(0, length, takeover=[0]))
    assert f"{length:,} steps" in html and "truncated, 1 steps taken over" in html
    assert frames_in(html, tmp_path) == frames


def test_keys_stay_text():
    episode = make_episode(0, 3)
    episode["observation", r"<i>$\x$"] = torch.zeros(3, 2)
    assert "<i>" not in notebook.episode_html(episode)


def test_other_tensordicts_are_shown_as_ever(tmp_path):
    episode, replay = make_episode(0, 4), lr.ExperienceReplay(tmp_path, 10)
    replay.extend(episode)
    others = episode[:2], episode[0], episode[:0], torch.cat([episode, episode]), episode["next"], replay[3:]
    assert [notebook.episode_html(other) for other in others] == [None] * 6


def test_scores_are_still_a_dict_and_outlive_their_videos(tmp_path):
    scores = lr.eval_policy(lr.make_env(), None, 2, max_steps=3, save_video=True, video_dir=tmp_path, max_videos=1)
    assert json.loads(json.dumps(scores)) == scores
    assert "0% success (95% interval 0–66%)" in scores._repr_html_()
    assert frames_in(scores._repr_html_(), tmp_path) == 4
    (tmp_path / "eval_episode_0.mp4").unlink()
    assert "<video" not in scores._repr_html_()


def test_a_long_plot_keeps_a_sparse_reward_near_its_step():
    steps, values = pictures.thinned((torch.arange(30_000) == 1501).float().numpy())
    assert len(steps) == 1000 and abs(steps[values.argmax()] - 1501) < 60 and values.max() == 1
