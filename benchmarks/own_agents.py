"""Stock TorchRL losses through `lr.train`: `DQNLoss` on CartPole and `TD3Loss` on Pendulum, with only public names.

python benchmarks/own_agents.py [--seeds 0 1 2]
"""

import argparse
import contextlib
import io
import tempfile
import time

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.modules import MLP, AdditiveGaussianModule, EGreedyModule, QValueActor, TanhModule, ValueOperator
from torchrl.objectives import DQNLoss, SoftUpdate, TD3Loss
from workloads import machine

import lerobot_rl as lr

STATE = ("observation", "state")


def network(inputs, outputs):
    return MLP(inputs, outputs, num_cells=[128, 128], activation_class=torch.nn.ReLU)


def dqn(env):
    actor = QValueActor(network(4, 2), in_keys=[STATE], spec=env.action_spec, action_space="categorical")
    loss = DQNLoss(actor, action_space="categorical", double_dqn=True, loss_function="smooth_l1")
    loss.make_value_estimator(gamma=0.99)
    policy = TensorDictSequential(actor, EGreedyModule(env.action_spec, eps_end=0.02, annealing_num_steps=2000))
    optimiser = torch.optim.Adam(loss.parameters(), 5e-4, fused=True)
    return lr.LossAgent(policy, loss, optimiser, SoftUpdate(loss, tau=0.02), n_step=5, gamma=0.99)


def td3(env):
    spec = env.action_spec
    actor = TensorDictSequential(
        TensorDictModule(network(3, 1), [STATE], ["raw"]), TanhModule(["raw"], ["action"], spec=spec)
    )
    loss = TD3Loss(actor, ValueOperator(network(4, 1), in_keys=[STATE, "action"]), action_spec=spec)
    loss.make_value_estimator(gamma=0.98)
    policy = TensorDictSequential(actor, AdditiveGaussianModule(spec, sigma_init=0.4, annealing_num_steps=4000))
    return lr.LossAgent(policy, loss, torch.optim.Adam(loss.parameters(), 1e-3, fused=True), SoftUpdate(loss, tau=0.01))


RUNS = {
    "DQNLoss": (dqn, "CartPole-v1", {"online_steps": 15_000, "replay_ratio": 0.5}),
    "TD3Loss": (td3, "Pendulum-v1", {"online_steps": 7000}),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    seeds = parser.parse_args().seeds
    torch.set_num_threads(1)
    print(
        f"{machine()}\n| Loss | Env | Seed | Random play | Last checkpoint | CPU seconds |\n|---|---|---|---|---|---|"
    )
    for seed in seeds:
        for name, (make, env_id, schedule) in RUNS.items():
            torch.manual_seed(seed)
            env, start = lr.make_env(env_id), time.process_time()
            options = {"seed": seed, "warmup_steps": 1000, "batch_size": 128, "eval": {"episodes": 20, "videos": 0}}
            with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
                score = lr.train(make(env), env, output_dir=folder, **schedule, **options).scores["avg_sum_reward"]
            seconds, floor = time.process_time() - start, lr.eval_policy(env, None, 20, seed=seed)["avg_sum_reward"]
            print(f"| `{name}` | {env_id} | {seed} | {floor:,.0f} | {score:,.0f} | {seconds:.0f} |", flush=True)
