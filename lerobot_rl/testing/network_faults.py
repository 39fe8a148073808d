"""A real learner and actor, a link between them that can be cut or slowed, and an env that keeps its own account."""

import collections
import contextlib
import hashlib
import os
import random
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

import lerobot_rl as lr
from lerobot_rl.collect.grpc.client import LearnerClient
from lerobot_rl.collect.grpc.link_pb2 import ActorStatus
from lerobot_rl.collect.grpc.options import LinkOptions
from lerobot_rl.collect.grpc.protocol import describe
from lerobot_rl.collect.grpc.upload_queue import UploadQueue
from lerobot_rl.testing.waiting import until

COMMAND = Path(sys.executable).with_name("lerobot-rl")
EXPERIMENT = (
    "agent=sac",
    "agent.hidden=[8]",
    "batch_size=4",
    "env=gym",
    "env.id=lerobot_rl.testing.network_faults:Journalled-v0",
)
LEARNING = ("online_steps=1000000", "replay_ratio=0.1", "checkpoint_every=20", "link.publish_every=0.2")


class Journalled(gymnasium.Env):
    """Episodes of noise. Once the actor has moved on from one, its digest is appended to the file in $JOURNAL."""

    observation_space = spaces.Box(0, 255, (48, 48, 3), np.uint8)
    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, length: int = 8) -> None:
        self.length, self.resets = length, 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.close()
        self.resets += 1
        self.frames: list[np.ndarray] = []
        self.actions: list[np.ndarray] = []
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.actions.append(action)
        if "JOURNAL" in os.environ and self.resets > 1:
            Path(os.environ["JOURNAL"]).with_suffix(".moving").touch()
        return self.observe(), 0.0, False, len(self.actions) == self.length, {}

    def observe(self) -> np.ndarray:
        self.frames.append(self.np_random.integers(256, size=(48, 48, 3), dtype=np.uint8))
        return self.frames[-1]

    def close(self) -> None:
        if "JOURNAL" in os.environ and self.resets > 1:  # the first is make_env's look at `info`
            with Path(os.environ["JOURNAL"]).open("a") as journal:
                journal.write(digest(np.stack(self.frames).transpose(0, 3, 1, 2), np.stack(self.actions)) + "\n")


gymnasium.register("Journalled-v0", f"{__name__}:Journalled")


def digest(frames: np.ndarray, actions: np.ndarray) -> str:
    return hashlib.sha256(frames.tobytes() + actions.tobytes()).hexdigest()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Relay:
    """Passes connections on to a loopback port. `pause` is slept for each 16 kB; `cut` drops and refuses them all."""

    def __init__(self, target: Any) -> None:
        self.target = target
        self.pause = 0.0
        self.is_cut = False
        self.ends: list[socket.socket] = []
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                near, far = self.listener.accept()[0], socket.socket()
                if self.is_cut or far.connect_ex(("127.0.0.1", self.target)):
                    near.close()
                    far.close()
                    continue
                self.ends += [near, far]
                for pair in ((near, far), (far, near)):
                    threading.Thread(target=self.carry, args=pair, daemon=True).start()

    def carry(self, source: socket.socket, sink: socket.socket) -> None:
        with contextlib.suppress(OSError), source:
            while data := source.recv(16384):
                time.sleep(self.pause)
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def cut(self) -> None:
        self.is_cut = True
        while self.ends:
            with contextlib.suppress(OSError):
                self.ends.pop().shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.cut()
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()


class Pair:
    """Each side's process, started again in the same folder as often as one likes."""

    def __init__(self, folder: Path, *actor_options: str) -> None:
        self.folder = Path(folder)
        self.port = free_port()
        self.processes: dict[str, subprocess.Popen] = {}
        self.relay, self.journal, self.actor_options = Relay(self.port), self.folder / "journal", actor_options

    def start(self, side: str) -> None:
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        if side == "actor":
            options = [f"link.port={self.relay.port}", "fps=20", *self.actor_options]
            environment["JOURNAL"] = str(self.journal)
        else:
            options = [f"link.port={self.port}", *LEARNING, f"resume={(self.folder / 'learner/config.yaml').exists()}"]
        command = [str(COMMAND), side, *EXPERIMENT, *options, f"output_dir={self.folder / side}"]
        self.processes[side] = subprocess.Popen(command, env=environment)

    def kill(self, side: str) -> None:
        assert self.processes[side].poll() is None, f"the {side} had died by itself"
        self.processes[side].kill()
        self.processes[side].wait()

    def stored(self) -> Sequence[Any]:
        folder = self.folder / "learner/replay"
        return lr.ExperienceReplay(folder).episodes() if (folder / "buffer.json").exists() else []

    def send_the_rest(self) -> None:
        """As a restarted actor would, but without playing more."""
        upload_queue, agent = (
            UploadQueue(self.folder / "actor/spool"),
            lr.make_agent("sac", lr.make_env(Journalled), hidden=[8]),
        )
        connection = LearnerClient(LinkOptions(port=self.port), describe(agent), upload_queue, ActorStatus)
        connection.connected.wait(120)
        connection.close(600)
        assert not upload_queue

    def await_progress(self) -> None:
        before = len(self.stored())
        until(lambda: len(self.stored()) > before + 1)

    def check(self) -> int:
        """Each episode that the actor moved on from is stored exactly once, bit for bit. Returns how many there are."""
        stored = collections.Counter[str]()
        for episode in self.stored():
            frames = np.concatenate([episode["observation", "image"], episode["next", "observation", "image"][-1:]])
            stored[digest(frames, episode["action"].numpy())] += 1
        finished = self.journal.read_text().split()
        assert finished
        assert set(finished) <= set(stored), "an episode was lost or changed"
        assert set(stored.values()) == {1}, "an episode was stored twice"
        return len(finished)

    def close(self) -> None:
        for process in self.processes.values():
            process.kill()
            process.wait()
        self.relay.close()


def survive(folder: Path, kills: int, seed: int = 0) -> int:
    """Kill a side at random instants, over a link that is cut and slowed. Returns the number of finished episodes."""
    chance = random.Random(seed)
    with contextlib.closing(Pair(folder)) as pair:
        pair.start("learner")
        pair.start("actor")
        for side in chance.sample(["learner", "actor"] * (kills // 2), kills):
            pair.relay.pause = 0.0
            pair.await_progress()
            pair.relay.pause = 0.02
            time.sleep(chance.uniform(0, 0.3))
            pair.relay.cut()
            time.sleep(chance.uniform(0, 0.3))
            pair.relay.is_cut, pair.relay.pause = False, chance.choice([0.0, 0.01])
            pair.await_progress()
            time.sleep(chance.uniform(0, 0.3))
            pair.kill(side)
            pair.start(side)
        pair.relay.pause = 0.0
        pair.await_progress()
        pair.processes["actor"].terminate()
        assert pair.processes["actor"].wait(60) == 130
        pair.send_the_rest()
        return pair.check()
