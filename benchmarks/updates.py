"""The CPU time of learning on one core, and what bfloat16 does to a learning curve.

    python benchmarks/updates.py step                        a whole step of SAC, beside SBX's (pip install sbx-rl)
    python benchmarks/updates.py agents [--before CHECKOUT]  each agent's sample and update, at its defaults
    python benchmarks/updates.py precision                   SAC's learning curves, with and without bfloat16
    python benchmarks/updates.py torchrl                     an update of SAC, beside TorchRL's `SACLoss`
    python benchmarks/updates.py backbone                    cached features, beside running the backbone

A whole step acts, stores, samples and updates on Pendulum-v1. Ours is `lr.train` at the settings of
`experiment=pendulum_sac`, with its buffer on disk and its metrics. SBX has the same networks, batch size and settings,
and also updates the critics and the actor once for each step. Its compilation is not counted.
"""

import argparse
import contextlib
import io
import itertools
import tempfile
import time
from pathlib import Path

import torch
from tensordict.nn import InteractionType, NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.modules import ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate
from turns import Contender, next_turn, serve, turns
from workloads import interleaved, machine

import lerobot_rl as lr
from lerobot_rl.agents.networks.blocks import mlp
from lerobot_rl.cli.config.compose import compose
from lerobot_rl.config.options import as_dict
from lerobot_rl.runs.options import TrainOptions

STATE = ("observation", "state")
EPISODE = 200  # steps of Pendulum-v1, which are one turn
TURNS = 7

CLONE = {"keypoints": 16, "hidden": [128, 128], "shift": 1, "recolour": 0.35, "state_noise": 0.5}
AGENTS = {  # each with its settings, whether it sees two 64 × 64 cameras, and its updates in a turn
    **{name: ({"name": name}, False, 12) for name in ("sac", "iql", "rebrac", "td3_bc", "bc", "flow")},
    **{name: ({"name": name}, False, 2) for name in ("calql", "fql", "tdmpc2")},
    "flow from cameras": ({"name": "flow", "draws": 4}, True, 15),
    "flow, as in so101_insert_clone": ({"name": "flow", "draws": 4, **CLONE}, True, 15),
    "bc, with those settings": ({"name": "bc", **CLONE}, True, 15),
}


def pendulum_sac():
    return as_dict(compose(TrainOptions, ["experiment=pendulum_sac"]))["agent"]


def our_steps(unfinished=False, **settings):
    with tempfile.TemporaryDirectory() as scratch:
        lr.train(
            pendulum_sac() | settings,
            "Pendulum-v1",
            online_steps=100 * EPISODE,
            unfinished=unfinished,
            batch_size=256,
            log_every=EPISODE,
            checkpoint_every=100 * EPISODE,
            eval={"episodes": 1, "every": 100 * EPISODE, "videos": 0},
            device="cpu",
            output_dir=Path(scratch, "run"),
            callback=lambda metrics: "critic_loss" in metrics and not next_turn(),
        )


def sbx_steps(steps_at_once):
    from sbx import SAC

    settings = pendulum_sac()
    model = SAC(
        "MlpPolicy",
        "Pendulum-v1",
        learning_rate=settings["lr"],
        gamma=settings["discount"],
        tau=settings["tau"],
        batch_size=256,
        learning_starts=0,
        train_freq=steps_at_once,
        gradient_steps=steps_at_once,
        policy_delay=settings["actor_every"],
        ent_coef=f"auto_{settings['temperature']}",
        target_entropy=settings["target_entropy"],
        policy_kwargs={"net_arch": list(settings["hidden"]), "n_critics": settings["critics"]},
        seed=0,
    )
    model.learn(EPISODE)
    while next_turn():
        model.learn(EPISODE, reset_num_timesteps=False)


def agent_updates(names, **settings):
    """Pendulum-v1 with batches of 256, or so101_insert with batches of 32, as a run of `flow` takes."""
    with tempfile.TemporaryDirectory() as scratch:
        data = {}
        for has_cameras in {AGENTS[name][1] for name in names}:
            env = lr.make_env("so101_insert", cameras=True) if has_cameras else lr.make_env("Pendulum-v1")
            replay = lr.ExperienceReplay(Path(scratch, str(has_cameras)), capacity=1000)
            for episode in lr.rollout(env, None, 1 if has_cameras else 5, seed=0):
                replay.extend(episode)
            data[has_cameras] = env, replay
        for name in names:
            options, has_cameras, updates = AGENTS[name]
            env, replay = data[has_cameras]
            agent = lr.make_agent(env=env, dataset=replay, device="cpu", **options, **settings)
            view = agent.view(replay)
            for _ in range(TURNS + 1):
                next_turn()
                for _ in range(updates):
                    agent.update(view.sample(32 if has_cameras else 256))
        next_turn()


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
    print(f"{title}: {', '.join(f'{name} {ms:,.2f} ms ({ms / ours:.2f}×)' for name, ms in times.items())}", flush=True)


def time_step(arguments):
    """Collecting an episode and then updating is our default. Updating after each step is SBX's."""
    for title, steps_at_once in (("An episode, then its updates", EPISODE), ("An update after each step", 1)):
        schedule = {"unfinished": steps_at_once == 1}
        contenders = {
            "ours": Contender("our_steps", schedule),
            "bfloat16=false": Contender("our_steps", schedule | {"bfloat16": False}),
            "SBX": Contender("sbx_steps", {"steps_at_once": steps_at_once}),
        }
        if arguments.before:
            contenders["before"] = Contender("our_steps", schedule, arguments.before)
        (seconds,) = turns(contenders, [TURNS])
        report(title, {name: 1000 * each / EPISODE for name, each in seconds.items()})


def time_agents(arguments):
    names = {"names": arguments.agents}
    contenders = {
        "ours": Contender("agent_updates", names),
        "bfloat16=false": Contender("agent_updates", names | {"bfloat16": False}),
    }
    if arguments.before:
        contenders["before"] = Contender("agent_updates", names, arguments.before)
    for seconds, agent in zip(turns(contenders, [TURNS] * len(arguments.agents)), arguments.agents, strict=True):
        report(agent, {name: 1000 * each / AGENTS[agent][2] for name, each in seconds.items()})


def compare_precisions(arguments):
    """The mean return over 20 starts after each 1,000 steps of `experiment=pendulum_sac`."""
    for seed, bfloat16 in itertools.product(range(3), (True, False)):
        rows = []
        with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
            lr.train(
                pendulum_sac() | {"bfloat16": bfloat16},
                "Pendulum-v1",
                online_steps=6000,
                seed=seed,
                eval={"episodes": 20, "every": 1000, "videos": 0},
                device="cpu",
                output_dir=Path(scratch, "run"),
                callback=rows.append,
            )
        returns = [round(row["avg_sum_reward"]) for row in rows if "avg_sum_reward" in row]
        print(f"Seed {seed}, bfloat16={bfloat16}: {returns}", flush=True)


def time_torchrl(arguments):
    with tempfile.TemporaryDirectory() as scratch:
        env, replay, agent = set_up("pendulum_sac", None, 5, Path(scratch, "state"))
        batch = replay.sample(256)
        updates = {
            "ours": lambda: agent.update(batch),
            "SACLoss": stock_update(env, batch),
            "with Adam's defaults": stock_update(env, batch, fused=None),
        }
        report("SAC", interleaved(updates, rounds=25, clock=time.process_time))


def time_backbone(arguments):
    with tempfile.TemporaryDirectory() as scratch:
        _, replay, agent = set_up("so101_cameras", lr.make_expert(), 20, Path(scratch, "cameras"))
        cached, frames = agent.view(replay), replay.view(**agent.sampling)
        updates = {"cached": lambda: agent.update(cached.sample(256)), "run": lambda: agent.update(frames.sample(256))}
        report("Backbone features", interleaved(updates, clock=time.process_time))


if __name__ == "__main__":
    torch.set_num_threads(1)
    serve(globals())
    parts = {
        "step": time_step,
        "agents": time_agents,
        "precision": compare_precisions,
        "torchrl": time_torchrl,
        "backbone": time_backbone,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--before", type=Path, help="a checkout of another commit, to time beside this one")
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=list(AGENTS))
    arguments = parser.parse_args()
    print(machine())
    parts[arguments.part](arguments)
