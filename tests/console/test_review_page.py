"""The review page in headless Chromium."""

import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

import lerobot_rl as lr
from lerobot_rl.testing.console import PHONE, wait_until_saved
from lerobot_rl.testing.episodes import make_episode
from lerobot_rl.testing.waiting import until

pytestmark = pytest.mark.slow

# Each request and each answer is late by its own time, so answers also overtake each other.
SLOW_LINK = """
const send = fetch;
let seed = 1;
const pause = () => new Promise((done) => setTimeout(done, (seed = (seed * 16807) % 2147483647) % 60));
window.held = Promise.resolve();
window.fetch = async (...request) => {
  await pause();
  const response = await send(...request);
  await pause();
  await held;
  return response;
};
"""
HOLD_ANSWERS = "() => { held = new Promise((done) => (window.release = done)) }"


def demonstrations(count, joints=6, length=60):
    """Smooth reaches, each with its own goal and duration."""
    draw = np.random.default_rng(0)
    episodes = []
    for _ in range(count):
        time = np.linspace(0, 1, length + draw.integers(-6, 7))[:, None]
        path = draw.normal(0, 0.05, joints) + draw.uniform(0.4, 0.8, joints) * np.sin(time * draw.uniform(1, 1.4))
        ends = np.arange(len(path) - 1) == len(path) - 2
        episodes.append({"observations": path, "actions": path[1:].copy(), "terminals": ends})
    return episodes


def save(episodes, name="data.pkl"):
    Path(name).write_bytes(pickle.dumps(episodes))
    return name


def record(count, length=8, name="demos", success=lambda tag: False):
    with lr.ExperienceReplay(name, 10_000) as replay:
        for tag in range(count):
            episode = make_episode(tag, length, image=False, success=success(tag), terminal=success(tag))
            episode["next", "reward"] = episode["next", "success"].float()
            replay.extend(episode, task="Lift the cube")
    return lr.ExperienceReplay(name, read_only=True)


@pytest.fixture
def review(view, tab):
    def open_(path, script="", **options):
        page = tab(view(path, **options), script)
        page.wait_for_selector(".plot")
        return page

    return open_


def numbers(page, rows="#rows tr"):
    return page.eval_on_selector_all(rows, "(rows) => rows.map((row) => +row.dataset.number)")


def selected(page):
    return numbers(page, "#rows tr[aria-selected=true]")


def outcomes(page):
    return page.locator("#rows td.outcome").all_inner_texts()


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
    wait_until_saved(page)


def click(page, target, **options):
    page.click(f"tr[data-number='{target}'] .steps" if isinstance(target, int) else target, **options)
    wait_until_saved(page)


def dropped(replay):
    return [number for number, edit in sorted(replay.store.edits.items()) if edit.dropped]


def test_the_flagged_among_200_are_found_dropped_in_one_action_and_brought_back(review):
    episodes, draw = demonstrations(200), np.random.default_rng(1)
    spoiled = sorted(draw.choice(200, 12, replace=False).tolist())
    for number in spoiled[::2]:
        episodes[number]["actions"] += draw.normal(0, 0.1, episodes[number]["actions"].shape)
    for number in spoiled[1::2]:
        for key in ("observations", "actions"):
            episodes[number][key][10:45] = episodes[number][key][10]
    page = review(save(episodes))
    replay = lr.load_dataset("data.pkl")
    table = replay.table()
    flagged = table.index[table["flags"].map(bool)].tolist()
    assert set(spoiled) <= set(flagged) and len(flagged) <= len(spoiled) + 5

    click(page, "[data-flag=jerky]")
    assert set(spoiled[::2]) <= set(numbers(page))
    assert numbers(page) == [number for number in flagged if "jerky" in table["flags"][number]]
    assert table["why"][selected(page)[0]].rpartition(": ")[2] in page.inner_text("#why")
    click(page, "[data-flag=flagged]")
    assert numbers(page) == flagged
    click(page, "#select-all")
    click(page, "#drop")
    assert dropped(replay) == flagged and len(replay.store.history()) == 1
    assert set(outcomes(page)) == {"dropped"} and f"{len(flagged)} dropped" in page.inner_text("#totals")
    click(page, "#undo")
    assert replay.num_episodes == 200 and "dropped" not in outcomes(page)
    press(page, "Shift+Z")
    assert dropped(replay) == flagged


class Model:
    """Each episode's mark and whether it is dropped, with undo and redo."""

    def __init__(self, count):
        self.states = [[(None, False)] * count]
        self.undone = []

    def press(self, key, chosen):
        before = self.states[-1]
        drop = not all(before[number][1] for number in chosen)
        edits = {
            "y": lambda state: (True, state[1]),
            "n": lambda state: (False, state[1]),
            "d": lambda state: (state[0], drop),
            "r": lambda state: (None, False),
        }
        if key == "z" and len(self.states) > 1:
            self.undone.append(self.states.pop())
        elif key == "Shift+Z" and self.undone:
            self.states.append(self.undone.pop())
        elif key in edits:
            after = [edits[key](state) if number in chosen else state for number, state in enumerate(before)]
            if after != before:
                self.states.append(after)
                self.undone.clear()


@pytest.mark.parametrize(("only", "seed"), [("all", 0), ("success", 1), ("kept", 2)])
def test_on_a_slow_link_no_key_edits_another_episode_than_the_selected(review, only, seed):
    replay = record(16, success=lambda tag: tag % 4 > 0)
    page, model, draw = review("demos", SLOW_LINK), Model(16), random.Random(seed)
    page.select_option("#only", only)
    moves = ["ArrowDown"] * 5 + ["ArrowUp"] * 3 + ["Shift+ArrowDown", "Shift+ArrowUp", "Escape", "Home", "Space"]
    for _ in range(120):
        key = draw.choice([*moves, *"yynnddrz", "Shift+Z"])
        before = selected(page)
        model.press(key, before)
        page.keyboard.press(key)
        page.wait_for_timeout(draw.choice([0, 0, 0, 80]))
        if key not in moves:
            assert selected(page) == before
        if only == "all" and key == "ArrowDown" and len(before) == 1:
            assert selected(page) == [min(before[0] + 1, 15)]
    wait_until_saved(page)
    labels = [replay.labels(number) for number in range(16)]
    assert [(each.success, each.dropped) for each in labels] == model.states[-1]
    assert sum(edit.in_force for edit in replay.store.history()) == len(model.states) - 1 > 10


def test_a_step_of_the_last_episode_is_not_applied_to_the_next(review):
    replay = record(3)
    page = review("demos", SLOW_LINK)
    press(page, *["ArrowRight"] * 3)
    page.evaluate(HOLD_ANSWERS)
    for key in ("ArrowDown", "]", "s", "n"):
        page.keyboard.press(key)
    assert page.inner_text("#title") == "Episode 1"
    page.evaluate("release()")
    wait_until_saved(page)
    assert list(replay.store.edits) == [1] and replay.labels(1).keep is None and replay.labels(1).success is False
    press(page, "ArrowRight", "[", *["ArrowRight"] * 3, "]")
    assert replay.labels(1).keep == range(1, 5)


def test_rows_are_selected_by_click_shift_control_and_keys(review):
    replay = record(10)
    page = review("demos")
    click(page, 2)
    click(page, 5, modifiers=["Shift"])
    click(page, 3, modifiers=["Control"])
    click(page, "tr[data-number='8'] input")
    assert selected(page) == numbers(page, "#rows tr:has(:checked)") == [2, 4, 5, 8]
    page.fill("#task", "Stack")
    press(page, "Enter")
    assert [number for number in range(10) if replay.labels(number).task == "Stack"] == [2, 4, 5, 8]
    press(page, "Escape", "Shift+ArrowUp", "Shift+ArrowUp")
    assert selected(page) == [6, 7, 8]
    page.fill("#search", "stack")
    press(page, "Enter", "Control+a", "n")
    assert sorted(number for number in range(10) if replay.labels(number).success is False) == [2, 4, 5, 8]


def test_space_plays_whatever_was_clicked_and_a_double_click_drops_once(review):
    replay = record(4, length=200)
    page = review("demos")
    click(page, "#drop")
    press(page, "ArrowDown", "Space")
    until(lambda: page.inner_text("#step") != "step 0")
    page.locator("#drop").hover()
    page.mouse.down()
    page.mouse.up()
    wait_until_saved(page)
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    press(page, "Enter")
    assert dropped(replay) == [0, 1]
    click(page, "#undo")
    press(page, "Space", "Enter")
    assert dropped(replay) == [0] and page.get_attribute("#play", "aria-pressed") == "false"


def test_an_edit_acts_on_what_is_listed(review):
    replay = record(160, length=4)
    page = review("demos")
    click(page, 3)
    page.fill("#search", "150")
    click(page, "#drop")
    assert dropped(replay) == [150]
    page.fill("#search", "nothing like it")
    press(page, "Enter", "d", "n")
    assert list(replay.store.edits) == [150] and page.is_visible("#nothing")


def test_one_success_leaves_the_others_unjudged(review):
    page = review(save(demonstrations(3)))
    press(page, "y")
    assert outcomes(page) == ["success", "unjudged", "unjudged"]


def test_a_folder_that_is_recorded_anew_is_followed(review):
    record(5)
    page = review("demos")
    shutil.rmtree("demos")
    record(2, length=11)
    until(lambda: page.locator("#rows td.steps").all_inner_texts() == ["11", "11"])
    until(lambda: page.get_attribute("#position", "max") == "10")
    press(page, "d")
    assert dropped(lr.ExperienceReplay("demos", read_only=True)) == [0]


def test_undo_takes_back_only_what_the_history_shows_and_reset_only_one_episode(review):
    page = review(save(demonstrations(3)))
    press(page, "y", "ArrowDown", "n", "d", "h")
    assert page.locator("#edits b").all_inner_texts() == ["Dropped", "Failure", "Success"]
    press(page, "r")
    assert outcomes(page) == ["success", "unjudged", "unjudged"]
    press(page, "z")
    assert outcomes(page)[1] == "dropped" and page.inner_text("#edits .undone b") == "Reset"

    page = review("data.pkl", episodes=[0])
    press(page, "h")
    assert page.locator("#edits b").all_inner_texts() == ["Success"]
    click(page, "#undo")
    assert page.is_disabled("#undo")
    assert lr.load_dataset("data.pkl").table(dropped=True)["dropped"].tolist() == [False, True, False]
    click(page, "#redo")
    assert outcomes(page) == ["success"]


def test_an_episode_that_leaves_the_filter_is_followed_by_the_next(review):
    record(8, success=lambda tag: tag % 2 == 0)
    page = review("demos")
    page.select_option("#only", "success")
    click(page, 4)
    press(page, "n")
    assert selected(page) == [4]
    press(page, "ArrowDown")
    assert (selected(page), numbers(page)) == ([6], [0, 2, 6])


def test_the_reading_is_that_of_the_cursors_step(review, tmp_path):
    record(1, length=1800, name="run/replay")
    Path("run/config.yaml").touch()
    Path("run/metrics.csv").write_text("step,loss\n" + "".join(f"{10 * row},{row}\n" for row in range(4000)))
    page = review("run")
    page.locator(".plot svg").first.click(position={"x": 333, "y": 20})
    steps = []
    for _ in range(4):
        press(page, "ArrowRight")
        steps.append(int(page.locator(".position").first.inner_text().removeprefix("step ").replace(",", "")))
        assert page.locator(".legend b").nth(1).inner_text() == str(steps[-1])
    assert np.diff(steps).tolist() == [1, 1, 1]
    click(page, "#run-tab")
    for x in (100, 301, 302):
        page.hover("#curves svg", position={"x": x, "y": 20})
        row = int(page.inner_text("#curves .legend b"))
        assert page.inner_text("#curves .position") == f"update {10 * row:,}"
        assert row == pytest.approx(3999 * x / page.locator("#curves svg").bounding_box()["width"], abs=13)


def test_a_duration_is_shown_only_with_a_rate(review):
    save([{name: values[:41] for name, values in demonstrations(1)[0].items()} | {"terminals": np.arange(41) == 40}])
    page = review("data.pkl")
    assert (page.inner_text("#facts"), page.inner_text("#step")) == ("41 steps", "step 0")
    assert review("data.pkl", fps=20).inner_text("#facts") == "41 steps, 2.0 s"


def test_a_success_that_is_trimmed_off_is_reported_and_can_be_placed_at_the_cursor(review):
    replay = record(1, success=lambda tag: True)
    page = review("demos")
    press(page, *["ArrowRight"] * 5, "]")
    assert "no longer" in page.inner_text("#toast") and "success, at step 7" in page.inner_text("#note")
    press(page, "ArrowLeft", "s")
    assert replay.episodes()[0]["next", "reward"][:, 0].tolist() == [0, 0, 0, 0, 1]
    assert outcomes(page) == ["success"] and page.is_hidden("#note")


def test_idle_starts_and_ends_are_trimmed_in_one_step(review):
    episodes = demonstrations(20)
    lengths = [len(episode["actions"]) for episode in episodes]
    for number in (3, 11):
        path = np.pad(episodes[number]["observations"], [(30, 20), (0, 0)], "edge")
        episodes[number] = {"observations": path, "actions": path[1:], "terminals": np.zeros(len(path) - 1, bool)}
    page = review(save(episodes))
    press(page, "a", "t")
    replay = lr.load_dataset("data.pkl")
    assert [edit.episodes for edit in replay.store.history()] == [(3, 11)]
    for number in (3, 11):
        kept = replay.labels(number).keep
        assert kept.start == pytest.approx(30, abs=2) and kept.stop <= 32 + lengths[number]
        assert page.inner_text(f"tr[data-number='{number}'] .steps") == str(len(kept))


def test_the_file_that_inspect_writes_shows_what_view_does(review, tab, cli):
    served = review(save(demonstrations(4)))
    press(served, "n", "ArrowDown", "d", "ArrowDown", "y", "h")
    cli("inspect", "data.pkl", "html=page.html")
    written = tab(Path("page.html").absolute().as_uri())
    written.wait_for_selector(".plot")
    written.keyboard.press("h")
    assert outcomes(written) == ["failure", "dropped", "success", "unjudged"]
    for part in ("#rows", "#totals", "#flags", "#edits"):
        assert written.inner_text(part) == served.inner_text(part)
    for only, expected in (("edited", [0, 1, 2]), ("dropped", [1])):
        written.select_option("#only", only)
        assert numbers(written) == expected
    assert written.is_hidden("#drop") and written.is_hidden("#undo")


def test_an_episode_with_a_nan_is_flagged_and_can_be_dropped(review):
    episodes = demonstrations(4)
    episodes[2]["observations"][7, 0] = np.nan
    page = review(save(episodes))
    click(page, "[data-flag=outlier]")
    assert selected(page) == [2] and "'observations' is not finite at step 7" in page.inner_text("#why")
    with pytest.raises(lr.LeRobotRLError, match="not finite"):
        lr.load_dataset("data.pkl")
    press(page, "d")
    assert lr.load_dataset("data.pkl").num_episodes == 3


def test_what_is_typed_stays_and_is_text(review):
    replay = record(3)
    page = review("demos")
    page.fill("#task", "007")
    page.fill("#keep-last", "5")
    click(page, "#failure")
    assert (page.input_value("#task"), page.input_value("#keep-last")) == ("007", "5")
    page.focus("#task")
    press(page, "Enter", "ArrowDown")
    assert (replay.labels(0).task, page.input_value("#keep-last")) == ("007", "7")
    page.fill("#task", task := "Put <img src=x onerror=alert(1)> the red cube into the left bowl")
    press(page, "Enter", "h")
    cell = page.locator("#rows td.task").nth(1)
    assert cell.inner_text() == task and task in page.inner_text("#edits") and page.locator("img").count() == 0
    assert cell.evaluate("(cell) => cell.scrollWidth <= cell.clientWidth")


def test_the_down_key_changes_no_box_and_a_reload_keeps_the_place(review):
    record(8, success=lambda tag: tag % 2 == 0)
    page = review("demos")
    page.select_option("#only", "success")
    page.fill("#search", "lift")
    for control, episode in (("#only", 2), ("#keep-last", 4)):
        page.focus(control)
        press(page, "ArrowDown")
        assert (selected(page), page.input_value("#only"), page.input_value("#keep-last")) == (
            [episode],
            "success",
            "7",
        )
    click(page, "[data-sort=number]")
    page.reload()
    page.wait_for_selector(".plot")
    assert (selected(page), numbers(page), page.input_value("#search")) == ([4], [6, 4, 2, 0], "lift")


def test_each_of_26_joints_has_its_own_colour_in_its_panel_and_can_be_hidden(review):
    page = review(save(demonstrations(2, joints=26)))
    panels = page.eval_on_selector_all(
        ".plot",
        "(plots) => plots.map((plot) => [...plot.querySelectorAll('polyline')].map((l) => l.getAttribute('stroke')))",
    )
    assert [len(set(colours)) for colours in panels] == list(map(len, panels)) == [9, 9, 8] * 2
    click(page, ".legend button >> nth=0")
    press(page, "ArrowDown")
    assert page.locator("polyline[points='']").count() == 1
    click(page, ".legend button >> nth=1", modifiers=["Shift"])
    assert page.locator("polyline[points='']").count() == 8
    page.set_viewport_size(PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


def test_a_buffer_that_is_opened_with_options_offers_only_edits_that_work(review):
    replay = record(3)
    page = review("demos", episodes=[1, 2])
    press(page, "d")
    assert dropped(replay) == [1]

    save([{name: values[:41] for name, values in demonstrations(1)[0].items()} | {"terminals": np.arange(41) == 40}])
    lr.convert("data.pkl", "at 20", fps=20)
    page = review("at 20", fps=10)
    press(page, "d", "z")
    assert "fps=" in page.inner_text("#refusal") and page.is_hidden("#drop") and page.is_hidden("#toast")


def test_edits_that_match_no_episode_are_reported(review):
    lr.load_dataset(save(demonstrations(3))).edit(2, drop=True)
    page = review(save(demonstrations(2)))
    assert "match no episode" in page.inner_text("#notices")
