"""The link between actors and a learner, on loopback. Without arguments, every part runs.

python benchmarks/link.py [delivery] [actors] [kills]

delivery  100 steps of two 128 px cameras, with no disk, beside `torch.save` of float32 step dicts on the same channel.
actors    The learner's memory and backlog while eight actors with cameras play at 10 Hz for two minutes.
kills     20 kills of either side, over a link that is cut and slowed. Each finished episode must be stored once.
"""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import grpc
import torch
from workloads import interleaved, machine

import lerobot_rl as lr
from lerobot_rl.collect.grpc import link_pb2 as messages
from lerobot_rl.collect.grpc import link_pb2_grpc as service
from lerobot_rl.collect.grpc import protocol, server
from lerobot_rl.collect.grpc.options import LinkOptions
from lerobot_rl.collect.wire import decode_episode, encode_episode
from lerobot_rl.testing.network_faults import COMMAND, free_port, survive
from lerobot_rl.testing.waiting import until


def as_step_dicts(episode):
    def observation(step):
        return {key: value / 255 if value.dtype == torch.uint8 else value.clone() for key, value in step.items()}

    return [
        {
            "state": observation(step["observation"]),
            "action": step["action"].clone(),
            "reward": step["next", "reward"].item(),
            "next_state": observation(step["next", "observation"]),
            "done": step["next", "done"].item(),
        }
        for step in episode
    ]


def torch_save(steps):
    torch.save(steps, file := io.BytesIO())
    return file.getvalue()


def delivery():
    """From an episode in one end's memory to the same in the other's, with no disk at either."""
    episode = next(lr.rollout(lr.make_env("so101_lift", cameras=True, image_size=128), None, seed=0))
    steps, done = as_step_dicts(episode), threading.Event()
    metadata = (protocol.VERSION_KEY, protocol.VERSION), (protocol.TOKEN_KEY, b"")

    def decode(payload):
        return torch.load(io.BytesIO(payload), weights_only=True) if payload[:2] == b"PK" else decode_episode(payload)

    def send(payload):
        label = messages.Piece(label=messages.Label(episode=protocol.envelope_of(payload)))
        chunks = (messages.Piece(chunk=chunk) for chunk in protocol.chunks_of(payload))
        learner.Upload((piece for part in ([label], chunks) for piece in part), metadata=metadata)

    def poll():
        while not done.is_set():
            source.poll(lambda episode, origin: None, True)

    source = server.LinkSource(LinkOptions(port=0), {})
    channel = grpc.insecure_channel(f"127.0.0.1:{source.port}", [("grpc.enable_http_proxy", 0)])
    with mock.patch.object(server, "decode_episode", decode), contextlib.closing(source), channel:
        threading.Thread(target=poll, daemon=True).start()
        learner = service.LinkStub(channel)
        encoders = {"ours": lambda: encode_episode(episode), "torch.save": lambda: torch_save(steps)}
        times = interleaved({name: lambda encode=encode: send(encode()) for name, encode in encoders.items()})
        done.set()
    for name, encode in encoders.items():
        print(f"{len(episode)} steps of two 128 px cameras, {name}: {times[name]:.0f} ms, {len(encode()) / 1e6:.1f} MB")


def actors(count=8, minutes=2):
    """Real actors at 10 Hz with two cameras, and a learner that trains meanwhile."""
    options = ["agent=sac", "env.cameras=true", "agent.hidden=[64]", f"link.port={free_port()}", "fps=10"]
    learning = ["online_steps=10000000", "batch_size=32", "replay_ratio=0.1"]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:

        def start(command, name, *more):
            arguments = [COMMAND, command, *options, *more, f"output_dir={folder}/{name}"]
            process = subprocess.Popen(arguments, env=os.environ | {"OMP_NUM_THREADS": "1"}, stderr=subprocess.DEVNULL)
            stack.callback(process.wait), stack.callback(process.kill)
            return process

        learner, *_ = start("learner", "learner", *learning), *(start("actor", number) for number in range(count))
        until(lambda: Path(folder, "learner/metrics.csv").exists())
        replay = lr.ExperienceReplay(f"{folder}/learner/replay")
        until(lambda: replay.num_episodes >= 2 * count, 300)
        for second in range(0, 60 * minutes + 1, 20):
            time.sleep(20 if second else 0)
            kilobytes = int(Path(f"/proc/{learner.pid}/status").read_text().partition("RssAnon:")[2].split()[0])
            waiting = len(list(Path(folder).glob("*/spool/*.safetensors")))
            print(
                f"{second} s: {len(replay):,} steps stored, {waiting} episodes wait, learner {kilobytes / 1e3:.0f} MB"
            )


def kills(count=20):
    with tempfile.TemporaryDirectory() as folder:
        finished = survive(folder, count)  # raises at a lost, changed or repeated episode
    print(f"{count} kills, cuts and slowdowns: each of {finished} finished episodes is stored once, bit for bit.")


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(machine())
    parts = {part.__name__: part for part in (delivery, actors, kills)}
    for name in sys.argv[1:] or parts:
        parts[name]()
