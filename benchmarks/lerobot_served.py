"""Policies on the real LeRobot's policy server, over loopback with 200 ms added to each round trip.

    python benchmarks/lerobot_served.py

Run it on Linux, where `lerobot[diffusion,remote]` and this package are installed. It puts itself in a network
namespace that has only loopback. The weights are random, and the robot is a fake that runs in real time.

1. An ACT on `lerobot-policy-server` gives the same actions as its checkpoint does here.
2. A diffusion policy drives the robot at 30 fps. A step is late if it missed its beat or was held for a late chunk.
3. A residual trains on it, and is updated again after the server has gone.
4. The server is killed in mid-episode, which must stop the robot.

LeRobot's command refuses any diffusion policy, so that one is served by its `PolicyServer` through a small subclass.
The exit status is 1 if a check fails.
"""

import asyncio
import contextlib
import dataclasses
import json
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

if __name__ == "__main__" and len(sys.argv) == 1:
    inside = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable, __file__, "check"]
    sys.exit(subprocess.call(["unshare", "--user", "--map-root-user", "--net", *inside]))

import gymnasium
import numpy as np
import torch
from lerobot.inference import ChunkPolicySpec, FeatureSpec, PolicyRunner
from lerobot.policies.diffusion.modeling_diffusion import DiffusionPolicy
from lerobot.policies.factory import make_pre_post_processors
from lerobot.remote_inference import PolicyServer, SessionWorker
from lerobot.transport import ZenohConfig, ZenohTransport
from lerobot_policy import CAMERA, PLAYED, SIDE, Joints, agree, save_act, save_diffusion

import lerobot_rl as lr
from lerobot_rl.collect.rollout import late_steps

FPS, DELAY, CHUNK, STEPS = 30, 0.2, 32, 900
ACT_PORT, DIFFUSION_PORT, DELAYED_PORT = 7447, 7448, 7449
NAMES = ("pan.pos", "lift.pos")
FEATURES = (
    FeatureSpec("observation.state", (2,), "float32", names=NAMES, semantics="degrees"),
    FeatureSpec(CAMERA, (SIDE, SIDE, 3), "uint8", "rgb", semantics="rgb"),
)
ACTION = FeatureSpec("action", (2,), "float32", names=NAMES, semantics="degrees")


class Robot:
    """With LeRobot's interface. Its camera is called "top", and the policy's "wrist"."""

    name = "fake"
    action_features = dict.fromkeys(NAMES, float)
    observation_features = action_features | {"top": (SIDE, SIDE, 3)}
    is_connected = False
    is_calibrated = True

    def __init__(self):
        self.joints = dict.fromkeys(NAMES, 0.0)
        self.random = np.random.default_rng(0)

    def connect(self, calibrate=True):
        self.is_connected = True

    def disconnect(self):
        self.is_connected = False

    def get_observation(self):
        return self.joints | {"top": self.random.integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8)}

    def send_action(self, action):
        self.joints = dict(action)
        return action


class Rewarded(gymnasium.RewardWrapper):
    def reward(self, reward):
        return 1.0


def robot_env(max_steps):
    limits = dict.fromkeys(NAMES, (-90, 90))
    options = {"fps": FPS, "limits": limits, "max_speed": 600, "reset_pause": 0, "max_steps": max_steps}
    return lr.make_env("robot", driver=Robot(), **options)


class ServableDiffusion(DiffusionPolicy):
    """With one observation step, it declares the chunks that the server's runner asks about."""

    def chunk_inference_spec(self):
        return ChunkPolicySpec(self.config.n_action_steps, self.config.n_action_steps)

    def predict_action_chunk(self, batch):
        return super().predict_action_chunk(batch | {"observation.state": batch["observation.state"][:, None]})


def serve_diffusion(folder):
    torch.set_num_threads(1)
    policy = ServableDiffusion.from_pretrained(folder).eval()
    before, after = make_pre_post_processors(policy.config, folder)
    runner = PolicyRunner(policy, before, after, action_interval=1 / FPS, features=FEATURES, action_feature=ACTION)
    worker = SessionWorker(runner, deployment="diffusion", artifact_identity="sha256:0", semantics="degrees")
    PolicyServer(worker, ZenohTransport(ZenohConfig(listen_endpoints=[endpoint(DIFFUSION_PORT)]))).serve()


def act_command(folder):
    config = {
        "deployment": "act",
        "semantics": "degrees",
        "model": {"repo_or_path": str(folder), "device": "cpu"},
        "zenoh": {"listen_endpoints": [endpoint(ACT_PORT)]},
        "features": [dataclasses.asdict(feature) for feature in FEATURES],
        "action_feature": dataclasses.asdict(ACTION),
    }
    path = folder.with_name("server.json")
    path.write_text(json.dumps(config))
    return [sys.executable, "-m", "lerobot.scripts.lerobot_policy_server", f"--config_path={path}"]


def endpoint(port):
    return f"tcp/127.0.0.1:{port}"


@contextlib.contextmanager
def running(command):
    with subprocess.Popen(command) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(port, process):
    while process.poll() is None:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            time.sleep(0.5)
            return
        time.sleep(0.2)
    sys.exit("A server did not start.")


async def relay():
    """Passes bytes on, each half of `DELAY` after it came."""

    async def one_way(reader, writer):
        queue = asyncio.Queue()

        async def deliver():
            while (item := await queue.get())[1]:
                await asyncio.sleep(item[0] - time.monotonic())
                writer.write(item[1])
            writer.close()

        delivering = asyncio.create_task(deliver())
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 20):
                queue.put_nowait((time.monotonic() + DELAY / 2, data))
        queue.put_nowait((0, b""))
        await delivering

    async def both_ways(reader, writer):
        try:
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", DIFFUSION_PORT)
        except OSError:
            writer.close()
            return
        await asyncio.gather(one_way(reader, far_writer), one_way(far_reader, writer))

    await (await asyncio.start_server(both_ways, "127.0.0.1", DELAYED_PORT)).serve_forever()


def policy_file(path, port, deployment, more=""):
    path.write_text(f"endpoint: {endpoint(port)}\ndeployment: {deployment}\n{more}")
    return path


def check_same_actions(folder):
    served = policy_file(folder.with_name("act.yaml"), ACT_PORT, "act")
    policies = (lr.load_agent(path, device="cpu").policy for path in (served, folder))
    there, here = (next(lr.rollout(lr.make_env(Joints), policy, seed=0, max_steps=10)) for policy in policies)
    return agree("a served ACT", there["action"], here["action"])


def check_rate(path):
    policy = lr.load_agent(path).policy
    with contextlib.closing(robot_env(STEPS)) as env:
        idle = next(lr.rollout(env, lambda step: step.set("action", torch.zeros(2)), max_steps=STEPS // 3))
        episode = next(lr.rollout(env, policy))
    print(f"with no policy at all, this machine misses {late_steps(idle)} of {len(idle)} beats")
    missed, held = late_steps(episode), policy.held_steps
    first = int(episode["action"].any(1).int().argmax())
    rate = (len(episode) - 1) / float(episode["timestamp"][-1] - episode["timestamp"][0])
    print(f"{len(episode)} steps at {rate:.2f} fps: {missed} missed their beat, and {held} were held for a late chunk")
    print(f"the first chunk came after {first} steps")
    return missed + held < 0.01 * len(episode) and first >= DELAY * FPS


def train_residual(path, run):
    agent = {"name": "residual", "bound": 2, "hold": 5, "actor_after": 20, "trial_episodes": 0}  # plays the latest
    scoring = {"episodes": 1, "videos": 0}
    env = lambda: Rewarded(robot_env(90).gymnasium_env)  # noqa: E731
    lr.train(agent, env, init_from=str(path), offline_steps=0, online_steps=180, eval=scoring, output_dir=run)


def check_learns_alone(run):
    agent, replay = lr.load_agent(run, device="cpu"), lr.load_dataset(run / "replay")
    metrics = [agent.update(agent.view(replay).sample(32)) for _ in range(2)]
    correction = max(float(each.get("correction", 0)) for each in metrics)
    print(f"with no server, the residual is updated from {len(replay)} steps; it corrects by {correction:.2g} bounds")
    return correction > 0


def check_stops(path, server):
    policy, killed = lr.load_agent(path).policy, []

    def kill():
        server.kill()
        killed.append(time.monotonic())

    with contextlib.closing(robot_env(STEPS)) as env:
        episodes = lr.rollout(env, policy)
        threading.Timer(3, kill).start()
        actions = next(episodes)["action"]
        seconds = time.monotonic() - killed[0]
        try:
            next(episodes)
        except lr.LeRobotRLError as error:
            print(f"stopped {seconds:.2f} s after the kill, with {len(actions)} steps kept: {error}")
            return torch.allclose(actions[-1], actions[-2], atol=1e-4)
    return False


def check(scratch):
    torch.manual_seed(0)
    act, diffusion = scratch / "act", scratch / "diffusion"
    config = save_act(act, n_action_steps=PLAYED)[0].config
    config.pretrained_backbone_weights = None  # or the server would download them
    config.save_pretrained(act)
    save_diffusion(diffusion, n_obs_steps=1, horizon=CHUNK, n_action_steps=CHUNK)
    threading.Thread(target=asyncio.run, args=[relay()], daemon=True).start()
    served = policy_file(scratch / "diffusion.yaml", DELAYED_PORT, "diffusion", "cameras: {top: wrist}")
    with running([sys.executable, __file__, "serve", diffusion]) as server:
        with running(act_command(act)) as act_server:
            wait_for(ACT_PORT, act_server)
            passed = [check_same_actions(act)]
        wait_for(DIFFUSION_PORT, server)
        passed.append(check_rate(served))
        train_residual(served, scratch / "run")
        passed.append(check_stops(served, server))
    return [*passed, check_learns_alone(scratch / "run")]


if __name__ == "__main__":
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("This runs only where loopback is the one interface. Start it without arguments.")
    if sys.argv[1] == "serve":
        serve_diffusion(Path(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            sys.exit(not all(check(Path(scratch))))
