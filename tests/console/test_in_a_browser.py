"""Whole recordings and reviews in headless Chromium, on the emulator."""

import contextlib
import itertools
import signal

import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.testing.console import PHONE, Command, wait_until_saved
from lerobot_rl.testing.waiting import until
from tests.console.endless import ARGUMENTS

pytestmark = pytest.mark.slow

TASK = "Lift <img src=x onerror=alert(1)> the </script> cube"
LISTEN = "window.heard = []; addEventListener('load', () => (sounds.play = (name) => heard.push(name)))"
PAD = """
window.pad = {mapping: "standard", axes: [0, 0, 0, 0.9], buttons: Array.from({length: 16}, () => ({value: 0}))};
navigator.getGamepads = () => [null, pad];
"""


class Operator:
    def __init__(self, page):
        self.page, self.keys = page, page.keyboard

    def wait_for(self, condition):
        """On a busy machine a page can fall silent. The arm then waits for Start, and a person would press that."""

        def met():
            state = self.page.evaluate("link.state")
            assert not state or state["phase"] != "fault", state["note"]
            if state and "went silent" in state["note"] and not condition(state):
                self.keys.press("Enter")
            return state and condition(state) and state

        return until(met, pause=0.05)

    def sees(self, word, episode):
        state = self.wait_for(lambda state: (state["phase"], state["episode"]["number"]) == (word.lower(), episode))
        until(lambda: self.wait_for(bool) and self.page.inner_text("#word") == word)
        return state

    def steps_pass(self, count=3):
        before = self.wait_for(bool)["steps"]
        self.wait_for(lambda state: state["steps"] >= before + count)

    def hold(self, key):
        self.keys.down(key)
        self.steps_pass()
        self.keys.up(key)


def moves_in(episode):
    """The operator's, in order, without repeats and without standing still."""
    moves = episode["action"][episode["intervention"][:, 0], :3].double().round(decimals=2).tolist()
    return [move for move, _ in itertools.groupby(filter(any, moves))]


def test_record_take_over_correct_and_review(arm, tab, closing, tmp_path):
    emulator, options = arm(scene=True)
    camera = ["env.cameras.front=emulator", "env.capture.front.fps=5", "env.image_size=32"]
    options += [*camera, "env.crop.front=[0,8,24,24]", "env.emulator_reward=false", "teleop=browser", "countdown=0.5"]
    options += [f"task={TASK}", f"output_dir={(demos := tmp_path / 'demos')}"]

    # A demonstration, after a take that is discarded.
    recording = closing(Command("record", *options, "episodes=1", "env.reset_pause=null"))
    you = Operator(page := tab(recording.address))
    you.wait_for(lambda state: state["phase"] == "ready")
    page.wait_for_selector("figure .crop")
    assert (page.inner_text("#word"), page.inner_text("#task"), page.locator("img").count()) == ("STOPPED", TASK, 0)
    page.click("#start")
    for ending in ("rerecord", "failure"):
        you.sees("YOU", 0)
        you.hold("s" if ending == "rerecord" else "a")
        page.click(f"#{ending}")
        you.wait_for(lambda state: "then press Start" in state["note"])
        if ending == "failure":  # a change of mind, in the pause
            page.click("#correct")
            you.wait_for(lambda state: state["last"]["success"])
        page.click("#start")
    assert "Recorded 1 episodes, 1 of them successful" in recording.finish()
    page.wait_for_selector("text=The run has ended")
    page.close()

    # A policy, a takeover from it, and a verdict that is corrected once it has been stored.
    lr.train("bc", None, demos, offline_steps=1, batch_size=2, output_dir=tmp_path / "policy")
    recording = closing(Command("record", *options, f"checkpoint={tmp_path / 'policy'}"))
    you = Operator(page := tab(recording.address, LISTEN))
    you.wait_for(lambda state: state["phase"] == "ready")
    you.keys.press("Enter")
    you.sees("POLICY", 1)
    you.steps_pass()
    you.hold("d")
    you.sees("YOU", 1)
    you.hold("c")
    you.keys.press("Space")
    you.sees("POLICY", 1)
    you.steps_pass()
    you.keys.press("y")
    (counted,) = you.sees("POLICY", 2)["recent"]
    assert page.inner_text("#success-rate") == "100%"
    you.keys.press("x")
    you.wait_for(lambda state: state["last"] == {"number": 1, "success": False})
    assert page.inner_text("#success-rate") == "0%"
    assert {"start", "takeover", "handback", "success", "failure"} <= set(page.evaluate("heard"))

    # Closing the page with a key held down stops the arm.
    you.keys.down("a")
    you.sees("YOU", 2)
    you.steps_pass()
    page.close()
    onlooker = Operator(page := tab(recording.address))
    onlooker.wait_for(lambda state: state["phase"] == "paused")

    def snapshot():
        page.wait_for_timeout(600)
        return page.evaluate("link.state.steps"), [servo["goal"] for servo in emulator.servos.values()]

    snapshot()  # the step under way ends
    assert snapshot() == snapshot()
    cut = page.evaluate("link.state.episode")
    page.set_viewport_size(PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    page.click("#stop")
    output = recording.finish()
    assert "You are in control." in output and "Corrected: episode 1 is a failure." in output

    replay = lr.ExperienceReplay(demos)
    shown, helped, stopped = replay.episodes()
    assert [moves_in(each) for each in (shown, helped, stopped)] == [
        [[0, 0.7, 0]],
        [[0, -0.7, 0], [0, 0, -0.7]],
        [[0, 0.7, 0]],
    ]
    assert shown["intervention"].all() and shown["next", "success"][-1] and shown["next", "reward"].sum() == 1
    assert helped["intervention"][:, 0].unique_consecutive().tolist() == [False, True, False]
    for episode, count in ((helped, counted), (stopped, cut)):
        assert (len(episode), episode["intervention"].sum()) == (count["steps"], count["taken_over"])
        assert not episode["next", "success"].any() and not episode["next", "reward"].any()
    assert stopped["next", "truncated"][-1] and replay.tasks == [TASK]

    # The review.
    review = closing(Command("view", demos))
    page, asked = tab(review.address), []
    page.on("request", lambda request: asked.append(request.url))
    page.wait_for_selector(".legend >> text=shoulder_pan")
    assert not any("films" in url for url in asked) and page.locator("img").count() == 0

    def listed():
        return [int(row.get_attribute("data-number")) for row in page.locator("#rows tr").all()]

    def edit(action, confirmation):
        action()
        wait_until_saved(page)
        assert confirmation in page.text_content("#toast")

    def choose(number):
        page.click(f"tr[data-number='{number}']")
        wait_until_saved(page)

    page.click("[data-sort=number]")
    assert listed() == [2, 1, 0]
    page.select_option("#only", "success")
    assert listed() == [0]
    page.select_option("#only", "all")
    choose(1)
    assert page.locator("rect.intervention").count() == page.locator(".plot").count() == 3
    until(lambda: page.evaluate("document.querySelector('video').readyState") >= 2)
    assert page.evaluate("document.querySelector('video').duration") == pytest.approx((len(helped) + 1) / 10)
    page.evaluate("document.querySelector('video').currentTime = 0.25")  # the plots follow the video,
    until(lambda: float(page.get_attribute(".plot line", "x1")) == pytest.approx(2000 / len(helped)))
    edit(lambda: page.click("#from-here"), "starting at step 2")
    width = page.locator(".plot svg").first.bounding_box()["width"]
    page.locator(".plot svg").first.click(position={"x": width * 7.5 / len(helped), "y": 20})  # and it follows them
    assert page.evaluate("document.querySelector('video').currentTime") == pytest.approx(0.75)
    edit(lambda: page.keyboard.press("]"), "ending at step 7")
    edit(lambda: page.click("#success"), "1: marked as a success")
    choose(2)
    edit(lambda: page.click("#drop"), "2: dropped")
    choose(0)
    page.fill("#task", "Empiler les cubes, s'il vous plaît")
    edit(lambda: page.keyboard.press("Enter"), "given the new task")
    edit(lambda: page.keyboard.press("n"), "0: marked as a failure")
    edit(lambda: page.click("#undo"), "Undid")

    first, second = replay.episodes()
    assert first["task"] == "Empiler les cubes, s'il vous plaît" and first["next", "success"][-1]
    assert torch.equal(first["action"], shown["action"]) and torch.equal(second["action"], helped["action"][2:8])
    assert second["next", "success"][:, 0].tolist() == [False] * 5 + [True] and second["task"] == TASK
    assert not replay.verify()
    review.process.send_signal(signal.SIGINT)
    review.finish()
    page.wait_for_selector("#trouble:has-text('does not answer')")


def test_a_gamepad_takes_over_on_an_actor_whose_learner_is_corrected_and_then_lost(tab, closing, tmp_path):
    run = ["agent=sac", "dataset=none", *ARGUMENTS, "online_steps=1000000"]
    run += ["warmup_steps=500000", "agent.hidden=[8]"]
    learner = closing(Command("learner", *run, "link.port=0", f"output_dir={tmp_path / 'run'}"))
    port = int(learner.address.rpartition(":")[2])
    options = [f"link.port={port}", "teleop=browser", "countdown=0", f"output_dir={tmp_path / 'actor'}"]
    actor = closing(Command("actor", *run, *options))
    you = Operator(page := tab(actor.address, PAD))
    you.wait_for(lambda state: state["phase"] == "ready")
    page.wait_for_selector("text=let go of the gamepad")  # whose stick is deflected
    page.evaluate("pad.axes[3] = 0.1")
    page.wait_for_selector("text=gamepad ready")

    @contextlib.contextmanager
    def holding(button):
        page.evaluate(f"pad.buttons[{button}].value = 1")
        yield
        page.evaluate(f"pad.buttons[{button}].value = 0")

    with holding(1):
        you.sees("POLICY", 0)
    with holding(5):
        page.evaluate("pad.axes[1] = -1")
        you.sees("YOU", 0)
        you.steps_pass()
        page.evaluate("dispatchEvent(new Event('blur'))")
        assert "lost the focus" in you.wait_for(lambda state: state["phase"] == "paused")["note"]
    page.evaluate("pad.axes[1] = 0; dispatchEvent(new Event('focus'))")
    you.sees("POLICY", 0)
    with holding(0):
        you.sees("POLICY", 1)

    replay = lr.ExperienceReplay(tmp_path / "run/replay", read_only=True)
    (episode,) = until(replay.episodes)
    assert moves_in(episode) == [[0.7, 0, 0]] and not episode["next", "success"].any()
    page.click("#correct")
    you.wait_for(lambda state: state["last"]["success"])
    assert replay.episodes()[0]["next", "success"][-1]

    assert page.inner_text("#link") == "idle"
    learner.process.kill()
    page.wait_for_selector("#link:has-text('NO LINK')")
    page.click("#correct")
    assert "There is no link" in you.wait_for(lambda state: state["notice"][1] == "error")["notice"][2]
    actor.process.kill()
    page.wait_for_selector("#word:has-text('OFFLINE')")
