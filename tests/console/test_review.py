"""What `view` serves."""

import contextlib
import json
import random
from pathlib import Path

import imageio.v3 as imageio
import pytest

import lerobot_rl as lr
from lerobot_rl.console.review import viewing
from lerobot_rl.console.server import MESSAGE_BYTES
from lerobot_rl.inspection import pictures
from lerobot_rl.testing.console import fetch
from lerobot_rl.testing.episodes import make_episode


@pytest.fixture
def view(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with contextlib.ExitStack() as stack:
        yield lambda path, **options: stack.enter_context(viewing(path, **options))


def ask(address, path, body=None):
    status, content = fetch(address, path, body=body if body is None else json.dumps(body))
    assert status == 200, content
    return json.loads(content)


def test_the_list_follows_writes_evictions_and_edits_as_the_buffer_reads_them(view):
    draw, replay = random.Random(0), lr.ExperienceReplay("demos", 60)
    address, revision = view("demos"), ""
    for tag in range(40):
        outcome = {"success": draw.random() < 0.5, "terminal": draw.random() < 0.5, "takeover": [draw.randrange(9)]}
        replay.extend(make_episode(tag, draw.randint(4, 9), image=False, **outcome), task=f"task {tag % 3}")
        number = draw.randint(max(tag - 3, 0), tag)
        change = draw.choice([{"success": True}, {"success": False}, {"keep": [1, 3]}, {"task": "<b>"}, {"drop": True}])
        assert ask(address, "/edit", {"episode": number} | change) == [number]
        if draw.random() < 0.2:
            ask(address, "/undo", {})
        listing = ask(address, f"/episodes?known={revision}")
        rows, revision = (
            [row for row in listing["episodes"] if row["steps"] and not row["dropped"]],
            listing["revision"],
        )
        for row, episode in zip(rows, replay.episodes(), strict=True):
            expected = {
                "number": episode["episode"][0].item(),
                "steps": len(episode),
                "total_reward": pytest.approx(episode["next", "reward"].sum().item(), rel=1e-5),
                "success": episode["next", "success"].any().item(),
                "terminated": episode["next", "terminated"][-1].item(),
                "takeover_steps": episode["intervention"].sum().item(),
                "task": episode["task"],
            }
            assert {name: row[name] for name in expected} == expected
    assert "episodes" not in ask(address, f"/episodes?known={revision}")


def test_a_video_is_encoded_once_when_asked_and_has_even_the_steps_that_are_cut(view, monkeypatch):
    with lr.ExperienceReplay("demos", 1000) as replay:
        replay.extend(make_episode(0, 70, takeover=[3, 4]))
        replay.edit(0, keep=range(2, 9), drop=True)
    films, write = [], pictures.write_film
    monkeypatch.setattr(pictures, "write_film", lambda *arguments: films.append(write(*arguments[:3], 16)))
    address = view("demos")
    assert ask(address, "/episodes")["episodes"][0]["steps"] == 7
    details = ask(address, "/episodes/0")
    assert (details["length"], details["keep"], details["takeovers"], films) == (70, [2, 9], [[3, 5]], [])
    (path := Path("film.mp4")).write_bytes(fetch(address, "/films/0")[1])
    assert len(imageio.imread(path, plugin="pyav")) == 71
    assert fetch(address, "/films/0", Range="bytes=4-7") == (206, b"ftyp") and len(films) == 1


def test_an_empty_folder_becomes_a_run(view):
    (folder := Path("la pièce, 1")).mkdir()
    address = view(folder)
    assert ask(address, "/episodes")["episodes"] == []
    lr.ExperienceReplay(folder / "replay", 100).extend(make_episode(0, 4))
    (folder / "metrics.csv").write_text("step,loss,pc_success\n10,0.5,\n20,nan,40\n")
    (folder / "videos/step_1").mkdir(parents=True)
    (folder / "videos/step_1/é 1.mp4").write_bytes(b"film")
    listing, run = ask(address, "/episodes"), ask(address, "/run")
    assert (len(listing["episodes"]), listing["has_run"]) == (1, True)
    assert [(each["name"], each["steps"], each["lines"]) for each in run["curves"]] == [
        ("loss", [10, 20], [[0.5, None]]),
        ("pc_success", [20], [[40]]),
    ]
    assert run["videos"] == ["videos/step_1/é 1.mp4"]
    assert fetch(address, "/files/videos/step_1/%C3%A9%201.mp4") == (200, b"film")


def test_an_edit_of_a_foreign_file_is_there_when_it_is_next_loaded(view):
    with lr.ExperienceReplay("demos", 100) as replay:
        for tag in range(3):
            replay.extend(make_episode(tag, 4, terminal=True))
    lr.convert("demos", "data.pkl")
    ask(view("data.pkl"), "/edit", {"episode": 1, "drop": True})
    assert [episode["action"][0, 0] for episode in lr.load_dataset("data.pkl").episodes()] == [0, -2]


def test_what_is_refused_is_explained_and_changes_nothing(view, cli, tmp_path):
    replay = lr.ExperienceReplay("run/replay", 100)
    replay.extend(make_episode(0, 4))
    (outside := tmp_path / "outside.mp4").write_bytes(b"private")
    Path("run/link.mp4").symlink_to(outside)
    Path("run/config.yaml").touch()
    address, drop = view("run"), '{"episode": 0, "drop": true}'
    for path in ("../outside.mp4", "%2e%2e%2foutside.mp4", outside, "link.mp4", "replay/buffer.json", "a%00.mp4"):
        assert fetch(address, f"/files/{path}") == (403, b"Only videos inside the folder are served.")
    for path in ("/", "/episodes", "/episodes/0", "/run", "/films/0", "/files/a.mp4", "/other"):
        assert fetch(address, path, token=False)[0] == 403
    for options, status, reason in [
        ({"body": drop, "token": False}, 403, "token"),
        ({"body": drop, "Origin": "http://other.invalid"}, 403, "origin"),
        ({"body": drop, "Host": "other.invalid"}, 403, "host name"),
        ({"body": drop.ljust(MESSAGE_BYTES + 1)}, 413, "at most 65,536 bytes"),
        ({"body": "drop"}, 400, "An edit is JSON"),
        ({"body": '{"episode": 7, "drop": true}'}, 409, "no episode 7"),
        ({"body": '{"episode": 0, "dorp": true}'}, 409, "Did you mean 'drop'"),
        ({"body": '{"episode": 0, "keep": [3, 2]}'}, 409, "steps 0 to 3"),
    ]:
        answer = fetch(address, "/edit", **options)
        assert answer[0] == status and reason in answer[1].decode()
    assert b"no edit to undo" in fetch(address, "/undo", body="")[1]
    assert len(replay) == 4
    assert "does not exist" in cli("view", "absent.pkl", status=1)
    assert "port is in use" in cli("view", "run", f"port={address.split(':')[2].partition('/')[0]}", status=1)
