"""What the live page shows and sends, in headless Chromium. The test plays the control loop, in the page's process."""

import contextlib

import numpy as np
import pytest

import lerobot_rl as lr
from lerobot_rl.collect.progress import Activity, Progress
from lerobot_rl.console.episode_log import Job
from lerobot_rl.console.live import serving
from lerobot_rl.console.operator_state import OperatorState
from lerobot_rl.console.options import ConsoleOptions
from lerobot_rl.envs.teleop.operator_ui import Driver
from lerobot_rl.robots.inputs import Intent, OutcomeKey
from lerobot_rl.testing.console import PHONE
from lerobot_rl.testing.waiting import until
from tests.console.running import SIM, Running

pytestmark = pytest.mark.slow

GREY, RED = np.full((48, 64, 3), 90, np.uint8), np.full((48, 64, 3), (200, 0, 0), np.uint8)
MIDDLE = """() => {
  const copy = new OffscreenCanvas(1, 1).getContext("2d");
  copy.drawImage(document.querySelector("canvas"), 0, 0, 1, 1);
  return [...copy.getImageData(0, 0, 1, 1).data];
}"""
BOXES = """selector => [...document.querySelectorAll(selector)]
  .map((node) => ({name: node.id || node.textContent, ...node.getBoundingClientRect().toJSON()}))
  .filter((box) => box.width)"""


@pytest.fixture
def served(capsys):
    """An operator state with a camera, and its page's address."""
    with contextlib.ExitStack() as stack:

        def serve(command="record", **job):
            state = OperatorState(command, countdown=0)
            state.teleop, state.fps, state.job = "browser", 10, Job(**job)
            state.cameras.shown = {"front": GREY}
            stack.enter_context(serving(state, ConsoleOptions()))
            state.update(Intent())
            return state, capsys.readouterr().out.split()[-1]

        yield serve


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: Running(capsys, [*arguments])


def play(state, outcome_key, *, aided=False):
    state.begin(Driver.YOU if aided else Driver.POLICY)
    state.count(success=None, late=False)
    state.judge(outcome_key)
    state.settle(stopping=False)


def reach(page, condition):
    """On a busy machine a page can fall silent. The run then waits for Start, and a person would press that."""

    def is_met():
        if page.evaluate("link.state?.note.includes('went silent')"):
            page.keyboard.press("Enter")
        return page.evaluate(f"link.state && (state => {condition})(link.state)")

    until(is_met, pause=0.03)


@pytest.mark.parametrize("size", [(667, 375), (844, 390), (375, 667), tuple(PHONE.values())], ids=str)
def test_on_a_phone_nothing_covers_the_camera_and_each_button_fits_a_finger(served, tab, size):
    state, address = served(task="Lift the cube", count=20, correct=print)
    play(state, OutcomeKey.SUCCESS)
    page = tab(address, phone=True)
    page.set_viewport_size({"width": size[0], "height": size[1]})
    page.wait_for_selector("canvas")
    boxes = page.evaluate(BOXES, "figure, #banner, button")
    camera = next(box for box in boxes if box["name"] == "front")
    assert camera["height"] >= 150 and len(boxes) == 19
    for box in boxes:
        assert box["height"] >= 44 and box["width"] >= 44, box
        assert box["left"] >= 0 and box["right"] <= size[0] and box["top"] >= 0 and box["bottom"] <= size[1], box
        for other in boxes:
            across = min(box["right"], other["right"]) - max(box["left"], other["left"])
            down = min(box["bottom"], other["bottom"]) - max(box["top"], other["top"])
            assert other is box or min(across, down) <= 0, (box, other)


def test_two_fingers_drive_a_demonstration_from_a_phone(command, tab):
    job = command("record", *SIM, "teleop=browser", "teleop.grace=0", "episodes=1", "output_dir=demos")
    page = tab(job.address, phone=True)
    page.tap("#start")
    reach(page, "state.phase === 'you'")
    screen = page.context.new_cdp_session(page)
    fingers = [
        {"x": box["x"] + 9, "y": box["y"] + 9} for box in page.evaluate(BOXES, "[data-code=KeyW], [data-code=KeyE]")
    ]
    for event, points in (("touchStart", fingers), ("touchEnd", [])):
        screen.send("Input.dispatchTouchEvent", {"type": event, "touchPoints": points})
        reach(page, f"state.steps > {page.evaluate('link.state.steps') + 5}")
    page.tap("#success")
    job.finish()
    actions = lr.ExperienceReplay("demos")[:]["action"].double().round(decimals=2).tolist()
    assert [0.7, 0, 0.7] in actions and actions[-1] == [0, 0, 0]


def test_a_key_that_is_held_from_the_reset_takes_the_first_step_from_the_policy(command, tab):
    job = command("record", *SIM, "teleop=browser", "teleop.grace=0", "policy=random", "episodes=1", "output_dir=demos")
    page = tab(job.address)
    reach(page, "state.phase === 'ready'")
    page.keyboard.down("w")
    page.keyboard.press("Enter")
    reach(page, "state.steps > 2")
    page.keyboard.press("y")
    job.finish()
    steps = lr.ExperienceReplay("demos")[:]
    assert steps["intervention"].all() and steps["action"][0].tolist() == pytest.approx([0.7, 0, 0])


def test_a_trial_in_which_the_operator_drove_is_marked_and_is_no_success(command, tab):
    job = command("eval", *SIM, "+env.teleop=browser", "eval.episodes=3", "eval.videos=0", "output_dir=scores")
    page = tab(job.address)
    page.click("#start")
    reach(page, "state.steps")
    page.keyboard.press("w")
    page.wait_for_selector("#episode:has-text('Trial 0 · aided')")
    for number, key in enumerate("yn"):
        page.keyboard.press(key)
        reach(page, f"state.episode.number === {number + 1} && state.episode.steps")
    assert (page.inner_text("#success-rate"), page.locator("#outcomes .aided").count()) == ("0%", 1)
    page.keyboard.press("n")
    assert "0% of 2 episodes" in job.finish() and "not counted: 1 aided" in job.finish()


@pytest.mark.parametrize("run", [["eval"], ["record", "env.control=joints"]], ids=["judging", "joints"])
def test_no_way_to_take_over_is_shown_where_it_would_do_nothing(command, arm, tab, run):
    job = command(*run, *arm()[1], "teleop=browser", "policy=random", "countdown=0")
    page = tab(job.address, phone=True)
    page.set_viewport_size({"width": 1024, "height": 768})
    reach(page, "state.phase === 'ready'")
    assert not any(page.is_visible(each) for each in ("#takeover", "#keys", "#touch", "#takeover-card"))
    page.click("#stop")
    job.finish(1 if run == ["eval"] else 0)


def test_a_key_that_the_control_loop_is_too_busy_for_is_shown_at_once(served, tab):
    state, address = served()
    state.press(None, "start")
    state.update(Intent())
    state.begin(Driver.POLICY)
    state.count(success=None, late=False)
    state.end()  # and the glide begins, in which nothing listens
    page = tab(address)
    page.click("#success")
    page.wait_for_selector("text=Success: waiting until this move ends")
    intent = Intent()
    state.update(intent)
    assert intent.outcome_key is OutcomeKey.SUCCESS
    page.wait_for_selector("#unanswered", state="hidden")


def test_a_changed_scene_is_overlaid_and_holds_the_robot_until_start(served, tab):
    state, address = served()
    state.press(None, "start")
    state.update(Intent())
    assert not state.holds()
    state.show_scene("The camera <b>front</b> has moved.", {"front": RED})
    page = tab(address)
    page.wait_for_selector("canvas")
    assert (page.inner_text("#word"), page.inner_text("#note")) == ("SCENE", "The camera <b>front</b> has moved.")
    assert page.evaluate(MIDDLE)[0] > 180
    state.show_scene(None, {})
    until(lambda: page.evaluate(MIDDLE)[0] < 100)
    assert state.holds()
    page.click("#start")
    until(lambda: state.update(Intent()) or not state.holds())


def test_a_blind_trial_shows_no_late_steps_by_which_a_slow_policy_would_be_known(served, tab):
    _, address = served("eval", is_blind=True)
    page = tab(address)
    page.wait_for_selector("canvas")
    assert not page.is_visible("#late-card") and page.evaluate("link.state.late_steps") is None


def test_the_learners_card_has_a_rate_only_while_it_updates(served, tab):
    progress = Progress(Activity.UPDATING, 1200, 1500, 13.0, 1500, 20_000)
    link = {"state": "connected", "backlog": 2}
    _, address = served("hil", link=lambda: link, progress=lambda: progress)
    page = tab(address)
    page.wait_for_selector("text=at update 1,200 of 1,500 (13 updates/s)")
    assert page.inner_text("#collected") == "1,500 of 20,000 steps, 2 episodes to send"
    progress = Progress(Activity.WAITING, 1500, 1500, 0.0, 1500, 20_000)
    page.wait_for_selector("#link:has-text('idle')")
    assert "updates/s" not in page.inner_text("#link-card")
