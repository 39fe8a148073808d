"""From a new arm to a scored policy without a named set-up, with keys typed through a terminal."""

import json
import os
import select
import subprocess
import sys

import pytest

import lerobot_rl as lr
from lerobot_rl.cli.main import main

COMMAND = [sys.executable, "-c", "import sys; from lerobot_rl.cli.main import main; sys.exit(main())"]


class Terminal:
    """A command, as a user sees it."""

    def __init__(self, *arguments):
        self._screen, theirs = os.openpty()
        self.process = subprocess.Popen([*COMMAND, *arguments], stdin=theirs, stdout=theirs, stderr=theirs)
        os.close(theirs)
        self._unread = b""

    def wait_for(self, text):
        """Returns what came before it."""
        while text.encode() not in self._unread:
            assert select.select([self._screen], [], [], 300)[0], self._unread
            try:
                self._unread += os.read(self._screen, 4096)
            except OSError:
                pytest.fail(f"It ended without '{text}': {self._unread.decode()}")
        before, _, self._unread = self._unread.partition(text.encode())
        return before.decode()

    def answer(self, *exchanges):
        for prompt, keys in exchanges:
            self.wait_for(prompt)
            os.write(self._screen, keys.encode())
        return self.process

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._screen)


@pytest.mark.slow
def test_calibrate_record_train_evaluate_and_replay(closing, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    emulator = closing(Terminal("emulate", "image_size=32", "faults.drop=0.01", "faults.echo=0.02"))
    port = emulator.wait_for("\n").split()[-1]
    for command in ("calibrate", "workspace"):
        process = closing(Terminal(command, f"port={port}", "timeout=0.1")).answer(
            *[("Enter", "\n")] * 2, ("Saved", "")
        )
        assert process.wait() == 0

    arm = ["env=robot", f"env.port={port}", "env.workspace=workspace.json", "env.cameras.front=emulator"]
    arm += ["env.image_size=32", "env.reset_speed=5", "env.timeout=0.1", "env.max_frame_age=60"]
    recording = closing(Terminal("record", *arm, "env.max_steps=9999", "teleop=keyboard", "output_dir=demos"))
    for take, keys in enumerate(["wr", "cgy", "an", ""], 1):
        recording.answer(("then press Enter", "\n"), (f"Take {take}", keys))
    recording.process.kill()
    recording.process.wait()
    episodes = lr.load_dataset("demos").episodes()  # a crash loses only the episode under way
    assert [episode["next", "success"].any() for episode in episodes] == [True, False]
    assert all(episode["intervention"].all() for episode in episodes)
    assert not any(episode["action"][:, 0].any() for episode in episodes)  # the discarded one moved ahead

    assert main(["record", *arm, "episodes=1", "output_dir=demos"]) == 0
    assert lr.load_dataset("demos").episodes()[2]["next", "reward"][-1] == 1  # the scripted expert lifts the cube
    assert main(["train", "dataset.path=demos", "env=none", "offline_steps=5", "batch_size=8", "output_dir=run"]) == 0
    assert main(["eval", *arm, "checkpoint=run", "eval.episodes=1", "eval.max_steps=3", "output_dir=scores"]) == 0
    assert json.loads((tmp_path / "scores/eval.json").read_text())["episodes"][0]["steps"] == 3
    assert (tmp_path / "scores/videos/eval_episode_0.mp4").stat().st_size > 0
    assert main(["replay", "demos", "episode=1", *arm]) == 0
    assert f"Played {len(episodes[1])} of {len(episodes[1])} steps" in capsys.readouterr().out
    emulator.process.terminate()
    assert emulator.process.wait() == 0
