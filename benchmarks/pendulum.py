"""Wall time to a return of -200 on Pendulum-v1: `experiment=pendulum_sac` beside Stable-Baselines3 at its settings.

    python benchmarks/pendulum.py [--chart docs/images/pendulum.png]

Each collects an episode and then updates once per step of it, on one thread. They take turns, and are scored after each
turn on the same 50 starts, off the clock. Our time includes syncing episodes to disk, checkpoints and curves.
Needs the `bench` extra.
"""

import argparse
import tempfile
import time
from pathlib import Path

import gymnasium
import torch
from matplotlib.figure import Figure
from stable_baselines3 import SAC
from tensordict import TensorDict
from torchrl.envs import ExplorationType, set_exploration_type
from workloads import machine

import lerobot_rl as lr
from lerobot_rl.cli.config.compose import compose
from lerobot_rl.collect.local import LocalSource
from lerobot_rl.config.options import as_dict
from lerobot_rl.runs.options import TrainOptions
from lerobot_rl.signals import StopRequest
from lerobot_rl.training.learner import Learner
from lerobot_rl.training.metrics import MetricsLog
from lerobot_rl.training.options import BATCH_SIZE, Schedule

TURN, GOAL, SEEDS = 1000, -200, (0, 1, 2)
CONFIG = as_dict(compose(TrainOptions, ["experiment=pendulum_sac"]))
SETTINGS = {name: value for name, value in CONFIG["agent"].items() if name != "name"}


class Ours:
    def __init__(self, seed, folder):
        torch.manual_seed(seed)
        env, self.folder, self.checkpoint = lr.make_env("Pendulum-v1"), folder, None
        self.agent = lr.make_agent("sac", env, device="cpu", **SETTINGS)
        self.policy = self.agent.policy
        self.replay = lr.ExperienceReplay(folder / "replay", capacity=CONFIG["capacity"])
        self.source = LocalSource(env, 1000 + seed, self.replay, StopRequest())

    def train_until(self, steps):
        schedule = Schedule(offline_steps=0, online_steps=steps, log_every=CONFIG["log_every"], checkpoint_every=steps)
        metrics = MetricsLog(self.folder)
        learner = Learner(self.agent, schedule, metrics, self.folder, replay=self.replay, source=self.source)
        if self.checkpoint:
            learner.restore(self.checkpoint)
        self.checkpoint = learner.run(StopRequest())


class Baselines:
    def __init__(self, seed, folder):
        self.model = SAC(
            "MlpPolicy",
            "Pendulum-v1",
            learning_rate=SETTINGS["lr"],
            gamma=SETTINGS["discount"],
            tau=SETTINGS["tau"],
            batch_size=BATCH_SIZE,
            learning_starts=0,
            train_freq=(1, "episode"),
            gradient_steps=-1,
            ent_coef=f"auto_{SETTINGS['temperature']}",
            target_entropy=SETTINGS["target_entropy"],
            policy_kwargs={"net_arch": SETTINGS["hidden"]},
            seed=seed,
            device="cpu",
        )

    def train_until(self, steps):
        self.model.learn(steps - self.model.num_timesteps, reset_num_timesteps=False)

    def policy(self, step):
        action, _ = self.model.predict(step["observation", "state"].numpy(), deterministic=True)
        return step.set("action", torch.from_numpy(action))


def score(policy, episodes=50):
    """All at once, which keeps the benchmark short."""
    envs, returns = gymnasium.make_vec("Pendulum-v1", episodes), 0
    state, _ = envs.reset(seed=10_000)
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        for _ in range(200):
            step = TensorDict({("observation", "state"): torch.from_numpy(state)}, [episodes])
            state, reward, *_ = envs.step(policy(step)["action"].numpy())
            returns += reward
    return returns.mean()


def race(seed, folder):
    """For each contender, (steps, seconds, return) after each turn, until it reaches the goal."""
    contenders = {"ours": Ours(seed, folder), "Stable-Baselines3": Baselines(seed, folder)}
    curves = {name: [] for name in contenders}
    for steps in range(TURN, 20 * TURN, TURN):
        for name, contender in contenders.items():
            if not (curve := curves[name]) or curve[-1][2] < GOAL:
                start = time.perf_counter()
                contender.train_until(steps)
                seconds = time.perf_counter() - start + (curve[-1][1] if curve else 0)
                curve.append((steps, seconds, score(contender.policy)))
    return curves


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", type=Path)
    chart = parser.parse_args().chart
    torch.set_num_threads(1)
    print(f"{machine()}\n| Seed | | Env steps | Seconds | Return |\n|---|---|---|---|---|")
    figure = Figure(figsize=(5, 2.8), layout="constrained")
    axes = figure.add_subplot(title="Pendulum-v1", xlabel="seconds of training", ylabel="return")
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as scratch:
            for colour, (name, curve) in enumerate(race(seed, Path(scratch)).items()):
                steps, seconds, returns = zip(*curve, strict=True)
                print(f"| {seed} | {name} | {steps[-1]:,} | {seconds[-1]:.0f} | {returns[-1]:.0f} |", flush=True)
                axes.plot(seconds, returns, f"C{colour}.-", label=None if seed else name)
    axes.legend(frameon=False)
    if chart:
        figure.savefig(chart, dpi=80)
