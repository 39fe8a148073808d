import base64
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import lerobot_rl as lr
from lerobot_rl.testing.episodes import make_episode
from tests.layouts import flat, save

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")


@pytest.fixture
def buffer(cli):
    replay = lr.ExperienceReplay("démos, 1=a", capacity=100)
    replay.extend(make_episode(0, 4, terminal=True, success=True, takeover=[1, 2]))
    replay.extend(make_episode(1, 6))
    return "démos, 1=a"


def test_inspect_describes_a_dataset_and_writes_nothing(cli, buffer):
    text = re.sub(" +", " ", cli("inspect", buffer, "action_bound=9"))
    for line in (
        "episodes 2 (1 terminated, 1 truncated)",
        "steps 10",
        "return mean 4.312, from 0.750 to 7.875",
        "success 50.0% of episodes",
        "takeovers 20.0% of steps, in 50.0% of episodes",
        "observation.image uint8 [3, 5, 7]",
        "layout: lerobot_rl buffer",
        "Warnings\n none",
    ):
        assert line in text
    assert re.search(r"size on disk [\d.]+kB", text)
    assert os.listdir() == [buffer]


def test_inspect_writes_large_numbers_out(cli):
    episode = make_episode(0, 3)
    episode["policy_version"] = np.array([[0], [7], [23_981]])
    episode["next", "reward"] = np.float32([[-12_345.6], [0], [0.123456]])
    lr.ExperienceReplay("large", capacity=10).extend(episode)
    text = cli("inspect", "large")
    assert "0 to 23,981" in text and "-12,346 to 0.1235" in text


def test_inspect_warns_of_what_would_ruin_training(cli):
    random = np.random.default_rng(0)

    def episode():
        seen = {name: random.integers(256, size=(31, 4, 4, 3), dtype="u1") for name in ("top", "wrist")}
        seen["state"] = random.random((31, 3)) * [1, 0, 1]
        return flat(
            30, observations=seen, next_observations=None, actions=random.random((30, 2)), rewards=random.random(30)
        )

    episodes = [episode() for _ in range(4)]
    episodes[0]["observations"]["top"][:] = 0
    episodes[1]["observations"]["wrist"][5:20] = episodes[1]["observations"]["wrist"][5]
    episodes[2]["observations"]["state"][7, 0] = np.nan
    episodes[3]["actions"][:12, 1] = 3
    warnings = cli("inspect", save(Path("data.pkl"), episodes)).partition("Warnings\n")[2].splitlines()
    expected = [
        "episodes 2 have a NaN or an infinity",
        "actions are out of bounds (±1, see action_bound=) at 10.0% of steps",
        "camera 'top' is black in episodes 0",
        "camera 'wrist' is frozen at times in episodes 1",
        "'observation.state' is constant in dimensions 1",
    ]
    assert [start for start in expected if any(line.strip().startswith(start) for line in warnings)] == expected
    assert len(warnings) == len(expected)


HOSTILE = "</script><img src=x onerror=document.title='ran'>"


@pytest.fixture
def page(cli, buffer):
    lr.convert(buffer, "data.pkl")
    source = save(Path("<b>x.pkl"), flat(**{HOSTILE: 1}))
    cli("inspect", source, "html=hostile.html")
    cli("inspect", "data.pkl", "html=la page, 1.html")
    return Path("la page, 1.html")


def test_the_page_is_self_contained_and_holds_the_files_text_as_data(page):
    html = page.read_text()
    data = json.loads(re.search(r'type="application/json">(.*?)</script>', html)[1])
    details = data["details"]["0"]
    assert details["interventions"] == [[1, 3]]
    assert [plot["name"] for plot in details["plots"]] == ["observation.state", "action", "next.reward"]
    assert np.frombuffer(base64.b64decode(*details["plots"][2]["lines"]), "<f4").tolist() == [0, 0.125, 0.25, 0.375]
    assert not re.search(r"""(src|href)=["'](?!data:)""", html)
    assert "<img" not in Path("hostile.html").read_text()


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium or Chrome")
def test_a_browser_draws_the_page(page, tmp_path):
    def render(path):
        quiet = [
            "--disable-background-networking",
            "--disable-component-update",
            "--host-resolver-rules=MAP * ~NOTFOUND",
        ]
        flags = [
            "--headless",
            "--disable-gpu",
            f"--user-data-dir={tmp_path}/profile",
            *quiet,
            *["--no-sandbox"] * (os.geteuid() == 0),
        ]
        return subprocess.run(
            [CHROMIUM, *flags, "--dump-dom", path.absolute().as_uri()], capture_output=True, text=True, timeout=120
        ).stdout

    document = render(page)
    assert (document.count("<polyline"), document.count("<video"), document.count("<tr data-number")) == (5, 1, 2)
    assert len(re.findall('<rect [^>]*class="intervention"', document)) == 3
    assert "<title>&lt;b&gt;x.pkl</title>" in render(Path("hostile.html"))


def test_convert_takes_import_options_and_several_sources(cli, buffer):
    cli("convert", buffer, buffer, "fusionné, 2", "drop=[0]", "resize=[2,4]", "keys.next.reward=null", "final_reward=1")
    merged = lr.ExperienceReplay("fusionné, 2")
    assert (len(merged), merged.schema["observation", "image"].shape) == (16, (3, 2, 4))
    assert merged[:]["next", "reward"].sum() == 3
    cli("convert", buffer, "hub", "format=lerobot", "fps=10", "task=Lift: the cube, now", "crop={image:[0,0,4,6]}")
    assert "observation.image               uint8 [3, 4, 6]" in cli("inspect", "hub")
    assert "already exists" in cli("convert", buffer, "hub", status=1)
    assert "a source and a destination" in cli("convert", buffer, status=1)


@pytest.mark.parametrize("option", ["fps=abc", "fps=[1]", "video=3.5", "final_reward=x", "resize=big", "image_max=no"])
def test_a_value_of_the_wrong_kind_is_named(cli, buffer, option):
    assert f"{option.partition('=')[0]} must be" in cli("convert", buffer, "out", option, status=1)
