"""The operator's pages, against the emulator and in headless Chromium. Without arguments, every part runs.

python benchmarks/console.py [rate] [stop] [review]

rate    The page drives the ideal arm at 30 fps while two 640×480 H.264 videos are recorded as its cameras. A second
        client asks for pictures and reads none.
stop    A scripted page drives the heavy arm sideways at 7 cm/s and 10 fps, and then goes silent or loses the focus.
        Times are from its last message until the arm is within 1 mm of rest, at the worst of six trials.
review  The time until the review page shows each action's result, with 100,000 episodes of 20 steps.
"""

import contextlib
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from tensordict import TensorDict

import lerobot_rl as lr
from lerobot_rl.emulator.server import Emulator
from lerobot_rl.testing.console import LAPTOP, Command, Socket, chromium, save_test_card, wait_until_saved
from lerobot_rl.testing.waiting import until

COUNT_PICTURES = "() => { const show = showPictures; window.shown = 0; showPictures = (data) => (shown++, show(data)) }"
AT_REST = 3  # ticks of 0.088°, about 1 mm at the tool


def arm_options(emulator, scratch):
    calibration = emulator.calibrate(scratch / "arm.json")
    return ["env=robot", f"env.port={emulator.port}", f"env.calibration={calibration}", "countdown=0"]


def rate(scratch, stack, steps=1200):
    """The page drives, and two cameras are recorded at full size. A second client asks for pictures and reads none."""
    card, emulator = save_test_card(scratch / "card.mp4", 5), stack.enter_context(Emulator(scene=False, ideal=True))
    options = [*arm_options(emulator, scratch), f"env.cameras.front={card}", f"env.cameras.wrist={card}"]
    options += ["env.image_size=null", "env.fps=30", f"env.max_steps={steps}", "env.reset_pause=null", "episodes=1"]
    command = Command("record", *options, "teleop=browser", f"output_dir={scratch / 'demos'}")
    stack.callback(command.process.kill)
    page = stack.enter_context(chromium()).new_page(viewport=LAPTOP)
    stalled = stack.enter_context(contextlib.closing(Socket(command.address)))
    page.goto(command.address)
    page.evaluate(COUNT_PICTURES)

    def state():
        stalled.send(pictures=True)
        return page.evaluate("link.state") or {"phase": None, "note": ""}

    while (now := state())["phase"] != "you":
        assert now["phase"] not in ("fault", "ended"), now["note"]
        if now["phase"] in ("ready", "paused") or "then press Start" in now["note"]:
            page.keyboard.press("Enter")
        time.sleep(0.2)
    began, shown_before = time.monotonic(), page.evaluate("shown")
    while (now := state())["phase"] == "you":
        key = "a" if now["steps"] // 30 % 2 else "d"
        page.keyboard.down(key)
        for _ in range(10):
            stalled.send(pictures=True)
            time.sleep(0.05)
        page.keyboard.up(key)
    shown = (page.evaluate("shown") - shown_before) / (time.monotonic() - began)
    page.keyboard.press("q")
    command.finish()

    # By the stored timestamps, so that a hold for a silent page counts as late too.
    periods = 1000 * lr.ExperienceReplay(scratch / "demos")["timestamp"].diff(dim=0)
    late = max(now["late_steps"], int((periods > 1.1 * 1000 / 30).sum()))
    print(
        f"{1000 / periods.mean():.2f} fps; {late} of {now['steps']:,} steps late ({late / now['steps']:.2%}); "
        f"longest period {periods.max():.1f} ms; the page showed {shown:.1f} pictures a second of each camera"
    )


def stop(scratch, stack, trials=6):
    """From a page's last word, as it drives the emulator's heavy arm sideways at 10 fps, until the base has stopped."""
    emulator = stack.enter_context(Emulator())
    command = Command("teleoperate", *arm_options(emulator, scratch), "teleop=browser", "env.reset_speed=3")
    stack.callback(command.process.kill)
    base, times = next(iter(emulator.servos.values())), {"silence": [], "lost focus": []}
    with contextlib.closing(Socket(command.address)) as page:
        page.wait_for(phase="ready")
        for trial in range(2 * trials):
            page.send(press="start")
            until(lambda: page.send(move=[0, 0, 0]) or page.wait_for()["phase"] == "you", pause=0)
            start = base["position"]
            while abs(base["position"] - start) < 100:
                page.send(move=[0, 1 if trial % 2 else -1, 0])
                last_word = time.monotonic()
                time.sleep(0.025)
            if (cause := list(times)[trial // trials]) == "lost focus":
                page.send(away=True)
                last_word = time.monotonic()
            samples = []
            while (now := time.monotonic() - last_word) < 1:
                samples.append((now, base["goal"], base["position"]))
                time.sleep(0.005)
            seconds, goals, positions = np.array(samples).T
            moving = goals != goals[-1], np.abs(positions - positions[-1]) > AT_REST
            times[cause].append([seconds[each].max(initial=0) for each in moving])
    for cause, each in times.items():
        goal, rest = np.max(each, axis=0)
        print(f"After {cause}, at worst of {trials}: last new goal {goal:.2f} s, within 1 mm of rest {rest:.2f} s")


def review(scratch, stack, episodes=100_000, length=20):
    """From each action until the page has drawn its result. The first includes computing the table."""
    torch.manual_seed(0)
    steps = episodes * length
    last = (torch.arange(steps) % length == length - 1)[:, None]
    path = torch.randn(episodes, length + 1, 9).cumsum(1)
    now, later = ({"state": states.reshape(steps, 9)} for states in (path[:, :-1], path[:, 1:]))
    outcome = {"observation": later, "reward": last.float(), "done": last, "terminated": last}
    with lr.ExperienceReplay(scratch / "many", steps) as replay:
        replay.extend(TensorDict({"observation": now, "action": later["state"][:, :4], "next": outcome}, steps))
    page = stack.enter_context(chromium()).new_page(viewport=LAPTOP)
    command = Command("view", scratch / "many")
    stack.callback(command.process.kill)
    actions = {
        "open": lambda: page.goto(command.address),
        "reload": page.reload,
        "sort by a measure": lambda: page.click("[data-sort=measure]"),
        "next episode": lambda: page.keyboard.press("ArrowDown"),
        "mark one": lambda: page.keyboard.press("n"),
        "trim one": lambda: page.keyboard.press("]"),
        "select all": lambda: page.keyboard.press("a"),
        "drop all": lambda: page.keyboard.press("d"),
        "undo that": lambda: page.keyboard.press("z"),
        "search": lambda: page.fill("#search", "777"),
    }
    print(f"{episodes:,} episodes of {length} steps:")
    for name, action in actions.items():
        began = time.monotonic()
        action()
        wait_until_saved(page)
        print(f"  {name:<20}{time.monotonic() - began:6.2f} s")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("rate", "stop", "review"):
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleaning:
            globals()[part](Path(folder), cleaning)
