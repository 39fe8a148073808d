"""What `view` serves."""

import base64
import json
import random
from pathlib import Path

import imageio.v3 as imageio
import numpy as np
import pytest

import lerobot_rl as lr
from lerobot_rl.console.server import MESSAGE_BYTES
from lerobot_rl.inspection import pictures
from lerobot_rl.testing.console import fetch
from lerobot_rl.testing.episodes import make_episode


class Client:
    """Keeps a copy of the table as the page does, from the rows that it is sent."""

    def __init__(self, address):
        self.address = address
        self.listing = {"revision": ""}
        self.rows = {}
        self.refresh()

    def path(self, path):
        return f"{path}{'&' if '?' in path else '?'}dataset={self.listing.get('dataset')}"

    def fetch(self, path, **options):
        return fetch(self.address, self.path(path), **options)

    def ask(self, path, body=None):
        status, content = self.fetch(path, body=body if body is None else json.dumps(body))
        assert status == 200, content
        return json.loads(content)

    def refresh(self):
        """Returns the numbers of the rows that came."""
        answer = self.ask(f"/episodes?known={self.listing['revision']}")
        self.listing |= answer
        table = answer.get("table", {"numbers": [], "gone": [], "columns": {}, "is_whole": "dataset" not in answer})
        self.rows = {number: row for number, row in self.rows.items() if not table["is_whole"]}
        for number in table["gone"]:
            del self.rows[number]
        columns = {name: unpacked(column) for name, column in table["columns"].items()}
        for place, number in enumerate(table["numbers"]):
            self.rows[number] = {name: values[place] for name, values in columns.items()}
        return table["numbers"]

    def retrace(self, verb):
        self.refresh()
        self.ask(f"/{verb}", {"history": self.listing["history"]["stamp"]})


def unpacked(column):
    if isinstance(column, str):
        return np.frombuffer(base64.b64decode(column), "<f4").tolist()
    return column if isinstance(column, list) else [column["values"][code] for code in column["codes"]]


def test_the_list_follows_writes_evictions_and_edits_as_the_buffer_reads_them(view):
    draw, replay = random.Random(0), lr.ExperienceReplay("demos", 60)
    page = Client(view("demos"))
    assert page.rows == {}
    for tag in range(40):
        outcome = {"success": draw.random() < 0.5, "terminal": draw.random() < 0.5, "takeover": [draw.randrange(9)]}
        replay.extend(make_episode(tag, draw.randint(4, 9), image=False, **outcome), task=f"task {tag % 3}")
        number = draw.randint(max(tag - 3, 0), tag)
        change = draw.choice([{"success": True}, {"success": False}, {"keep": [1, 3]}, {"task": "<b>"}, {"drop": True}])
        changed = page.ask("/edit", {"episodes": [number]} | change)["changed"]
        assert changed in (f"episode {number}", None)
        if changed and draw.random() < 0.2:
            page.retrace("undo")
        page.refresh()
        rows = {number: row for number, row in sorted(page.rows.items()) if not row["dropped"]}
        assert list(rows) == [episode["episode"][0].item() for episode in replay.episodes()]
        for row, episode in zip(rows.values(), replay.episodes(), strict=True):
            expected = {
                "steps": len(episode),
                "return": pytest.approx(episode["next", "reward"].sum().item(), rel=1e-5),
                "interventions": episode["intervention"].sum().item(),
                "task": episode["task"],
            }
            assert {name: row[name] for name in expected} == expected
            assert (row["outcome"] == "success") == episode["next", "success"].any()
        assert [row["flags"] for row in rows.values()] == replay.table()["flags"].tolist()
    assert page.refresh() == []


def test_an_edit_sends_only_its_rows_and_may_name_more_episodes_than_fit_a_message(view):
    replay = lr.ExperienceReplay("demos", 1000)
    for tag in range(20):
        replay.extend(make_episode(tag, 4, image=False))
    page = Client(view("demos"))
    assert page.ask("/edit", {"episodes": [3, 5] * MESSAGE_BYTES, "drop": True})["changed"] == "episodes 3, 5"
    assert page.refresh() == [3, 5]


def test_undo_and_redo_take_only_the_edit_that_the_page_shows(view):
    replay = lr.ExperienceReplay("demos", 100)
    for tag in range(3):
        replay.extend(make_episode(tag, 4, image=False))
    replay.edit(0, drop=True)
    page = Client(view("demos"))
    replay.edit(1, drop=True)
    status, reason = page.fetch("/undo", body=json.dumps({"history": page.listing["history"]["stamp"]}))
    assert (status, replay.num_episodes) == (409, 1) and b"edited elsewhere" in reason
    page.retrace("undo")
    page.retrace("undo")
    page.retrace("redo")
    page.refresh()
    history = page.listing["history"]
    assert (history["undo"]["episodes"], history["redo"]["episodes"]) == ("episode 0", "episode 1")
    assert replay.table().index.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("other", "typed", "task"), [("a", "7", "7"), (3, "7", 7), (3, "007", "007"), ("a", "007", "007")]
)
def test_digits_become_an_id_only_among_ids_and_if_none_is_lost(view, other, typed, task):
    replay = lr.ExperienceReplay("demos", 100)
    replay.extend(make_episode(0, 4, image=False), task=other)
    Client(view("demos")).ask("/edit", {"episodes": [0], "task": typed})
    assert replay.labels(0).task == task


@pytest.mark.parametrize("name", ["demos", "data.pkl"])
def test_a_dataset_that_is_made_anew_is_shown_and_gets_no_edit_meant_for_the_old(view, name):
    def record(length):
        with lr.ExperienceReplay(f"source{length}", 100) as replay:
            replay.extend(make_episode(length, length, image=False, terminal=True))
        lr.convert(f"source{length}", name)

    record(4)
    page = Client(view(name))
    stale = page.path("/edit")
    Path(name).rename("old")
    page.refresh()
    assert page.rows == {}
    record(6)
    status, reason = fetch(page.address, stale, body='{"episodes": [0], "drop": true}')
    assert status == 409 and b"has been replaced" in reason
    page.refresh()
    assert (page.rows[0]["steps"], page.rows[0]["dropped"]) == (6, False)


def test_a_video_is_encoded_once_when_asked_and_has_even_the_steps_that_are_cut(view, monkeypatch):
    with lr.ExperienceReplay("demos", 1000) as replay:
        replay.extend(make_episode(0, 70, takeover=[3, 4]))
        replay.edit(0, keep=range(2, 9), drop=True)
    films, write = [], pictures.write_film
    monkeypatch.setattr(pictures, "write_film", lambda *arguments: films.append(write(*arguments[:3], 16)))
    page = Client(view("demos"))
    assert page.rows[0]["steps"] == 7
    details = page.ask("/episodes/0")
    assert (details["length"], details["keep"], details["interventions"], films) == (70, [2, 9], [[3, 5]], [])
    (path := Path("film.mp4")).write_bytes(page.fetch("/films/0")[1])
    assert len(imageio.imread(path, plugin="pyav")) == 71
    assert page.fetch("/films/0", Range="bytes=4-7") == (206, b"ftyp") and len(films) == 1


def test_an_empty_folder_becomes_a_run(view):
    (folder := Path("la pièce, 1")).mkdir()
    page = Client(view(folder))
    assert page.rows == {}
    lr.ExperienceReplay(folder / "replay", 100).extend(make_episode(0, 4))
    (folder / "metrics.csv").write_text("step,loss,pc_success\n10,0.5,\n20,nan,40\n")
    (folder / "videos/step_1").mkdir(parents=True)
    (folder / "videos/step_1/é 1.mp4").write_bytes(b"film")
    run = page.ask("/run")
    assert (page.refresh(), page.listing["has_run"]) == ([0], True)
    assert [(each["name"], each["steps"], unpacked(*each["lines"])) for each in run["curves"]] == [
        ("loss", [10, 20], pytest.approx([0.5, np.nan], nan_ok=True)),
        ("pc_success", [20], [40]),
    ]
    assert run["videos"] == ["videos/step_1/é 1.mp4"]
    assert page.fetch("/files/videos/step_1/%C3%A9%201.mp4") == (200, b"film")


def test_an_edit_of_a_foreign_file_is_there_when_it_is_next_loaded(view):
    with lr.ExperienceReplay("demos", 100) as replay:
        for tag in range(3):
            replay.extend(make_episode(tag, 4, terminal=True))
    lr.convert("demos", "data.pkl")
    Client(view("data.pkl")).ask("/edit", {"episodes": [1], "drop": True})
    assert [episode["action"][0, 0] for episode in lr.load_dataset("data.pkl").episodes()] == [0, -2]


def test_what_is_refused_is_explained_and_changes_nothing(view, cli, tmp_path):
    replay = lr.ExperienceReplay("run/replay", 100)
    replay.extend(make_episode(0, 4))
    (outside := tmp_path / "outside.mp4").write_bytes(b"private")
    Path("run/link.mp4").symlink_to(outside)
    Path("run/config.yaml").touch()
    address, drop = view("run"), '{"episodes": [0], "drop": true}'
    page = Client(address)
    for path in ("../outside.mp4", "%2e%2e%2foutside.mp4", outside, "link.mp4", "replay/buffer.json", "a%00.mp4"):
        assert fetch(address, f"/files/{path}") == (403, b"Only videos inside the folder are served.")
    for path in ("/", "/episodes", "/episodes/0", "/run", "/films/0", "/files/a.mp4", "/other"):
        assert fetch(address, path, token=False)[0] == 403
    for options, status, reason in [
        ({"body": drop, "token": False}, 403, "token"),
        ({"body": drop, "Origin": "http://other.invalid"}, 403, "origin"),
        ({"body": drop, "Host": "other.invalid"}, 403, "host name"),
        ({"body": drop, "Content-Length": 2**24 + 1}, 413, "at most 16,777,216 bytes"),
        ({"body": "drop"}, 400, "An edit is JSON"),
        ({"body": '{"episodes": [7], "drop": true}'}, 409, "no episode 7"),
        ({"body": '{"episodes": [0], "dorp": true}'}, 409, "Did you mean 'drop'"),
        ({"body": '{"episodes": [0], "keep": [3, 2]}'}, 409, "steps 0 to 3"),
        ({"body": '{"episodes": [0], "keep": "1:2"}'}, 400, "An edit is JSON"),
    ]:
        answer = page.fetch("/edit", **options)
        assert answer[0] == status and reason in answer[1].decode()
    assert b"no edit to undo" in page.fetch("/undo", body=json.dumps({"history": page.listing["history"]["stamp"]}))[1]
    assert len(replay) == 4
    assert "does not exist" in cli("view", "absent.pkl", status=1)
    assert "port is in use" in cli("view", "run", f"port={address.split(':')[2].partition('/')[0]}", status=1)
