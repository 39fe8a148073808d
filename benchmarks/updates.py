"""The time of one update: our SAC beside TorchRL's `SACLoss`, and cached features beside running the backbone.

python benchmarks/updates.py
"""

import tempfile
from pathlib import Path

import torch
from tensordict.nn import InteractionType, NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.modules import ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate
from workloads import interleaved, machine

import lerobot_rl as lr
from lerobot_rl.agents.networks.blocks import mlp
from lerobot_rl.cli.config.compose import compose
from lerobot_rl.config.options import as_dict
from lerobot_rl.runs.options import TrainOptions

STATE = ("observation", "state")


class Critic(nn.Sequential):
    def forward(self, state, action):
        return super().forward(torch.cat([state, action], -1))


def stock_update(env, batch, fused=True):
    """The same networks, with one backward pass and one optimiser. Fused, it is the fastest way to use it."""
    network = nn.Sequential(mlp(3, [256, 256], 2), NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(network, [STATE], ["loc", "scale"]),
        ["loc", "scale"],
        spec=env.action_spec,
        distribution_class=TanhNormal,
        distribution_kwargs={"low": -2, "high": 2},
        default_interaction_type=InteractionType.RANDOM,
    )
    loss = SACLoss(actor, ValueOperator(Critic(*mlp(4, [256, 256], 1)), in_keys=[STATE, "action"]), loss_function="l2")
    targets, optimiser = SoftUpdate(loss, tau=0.005), torch.optim.Adam(loss.parameters(), 1e-3, fused=fused)

    def update():
        losses = loss(batch.copy())
        optimiser.zero_grad()
        (losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_alpha"]).backward()
        optimiser.step()
        targets.step()

    return update


def set_up(experiment, policy, episodes, folder):
    config = as_dict(compose(TrainOptions, [f"experiment={experiment}"]))
    env, replay = lr.make_env(config["env"].pop("id"), **config["env"]), lr.ExperienceReplay(folder, capacity=10_000)
    for episode in lr.rollout(env, policy, episodes, seed=0):
        replay.extend(episode)
    return env, replay, lr.make_agent(config["agent"].pop("name"), env, replay, device="cpu", **config["agent"])


def report(title, times):
    ours = next(iter(times.values()))
    print(f"{title}: {', '.join(f'{name} {ms:,.1f} ms ({ms / ours:.2f}×)' for name, ms in times.items())}", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        env, replay, agent = set_up("pendulum_sac", None, 5, Path(scratch, "state"))
        batch = replay.sample(256)
        stock = {"SACLoss": stock_update(env, batch), "with Adam's defaults": stock_update(env, batch, fused=None)}
        report("SAC", interleaved({"ours": lambda: agent.update(batch)} | stock, rounds=25))

        env, replay, agent = set_up("so101_cameras", lr.make_expert(), 20, Path(scratch, "cameras"))
        cached, frames = agent.view(replay), replay.view(**agent.sampling)
        updates = {"cached": lambda: agent.update(cached.sample(256)), "run": lambda: agent.update(frames.sample(256))}
        report("Backbone features", interleaved(updates))
