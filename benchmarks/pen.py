"""Offline RL on 25 human demonstrations of Adroit's pen task, beside CORL's published scores for pen-human-v1.

    python benchmarks/pen.py pen2_sparse.npy [--agents bc iql rebrac] [--updates 1000000] [--seeds 3] [--episodes 50]

The file is rlkit's (github.com/rail-berkeley/rlkit); the demonstrations are by Rajeswaran et al. 2018. Its rewards are
-1 and 0, so the env's dense reward is computed from each next observation. It needs the `fetch` extra.

The env is gymnasium-robotics' AdroitHandPen-v1 at 100 steps, and not D4RL's pen-v1 on the older MuJoCo. Scores are
normalised by D4RL's reference returns all the same. CORL's are after a million updates.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
from tensordict import TensorDictBase

import lerobot_rl as lr

RANDOM_RETURN, EXPERT_RETURN = 96.26, 3076.83
CORL = {"bc": "71.0 ± 6.3", "iql": "78.5 ± 8.2", "rebrac": "103.2 ± 8.5", "cql": "13.7 ± 17.0", "td3_bc": "-3.9 ± 0.2"}
SETTINGS = {"rebrac": {"actor_bc_coef": 0.1, "critic_bc_coef": 0.5}}  # CORL's for this data; the others have ours
STATE = ("observation", "state")


def dense_reward(steps: TensorDictBase) -> torch.Tensor:
    state = steps["next", *STATE]
    height = state[:, 26:27]
    similarity = (state[:, 33:36] * state[:, 36:39]).sum(1, keepdim=True)
    distance = state[:, 39:42].norm(dim=1, keepdim=True)
    bonus = (distance < 0.075) * (10 * (similarity > 0.9) + 50 * (similarity > 0.95))
    return similarity - distance + bonus - 5 * (height < 0.075)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--agents", nargs="+", default=["bc", "iql", "rebrac"])
    parser.add_argument("--updates", type=int, default=1_000_000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--episodes", type=int, default=50)
    arguments = parser.parse_args()
    torch.set_num_threads(1)

    env = lr.make_env("gymnasium_robotics:AdroitHandPen-v1", max_episode_steps=100)
    played = next(lr.rollout(env, None, seed=0))
    assert len(played) == 100
    torch.testing.assert_close(dense_reward(played), played["next", "reward"], atol=1e-4, rtol=0)
    demos = lr.load_dataset(arguments.data, keys={"observation.state_observation": None})
    demos.derive(("next", "reward"), dense_reward, producer="dense pen reward")

    rows = []
    for name in arguments.agents:
        started = time.process_time()
        scores = []
        for seed in range(arguments.seeds):
            with tempfile.TemporaryDirectory() as folder:
                run = lr.train(
                    {"name": name, **SETTINGS.get(name, {})},
                    env,
                    demos,
                    offline_steps=arguments.updates,
                    batch_size=256,
                    seed=seed,
                    eval={"episodes": arguments.episodes, "every": arguments.updates, "videos": 0},
                    output_dir=Path(folder, "run"),
                )
            scores.append(100 * (run.scores["avg_sum_reward"] - RANDOM_RETURN) / (EXPERT_RETURN - RANDOM_RETURN))
            print(f"{name}, seed {seed}: {scores[-1]:.1f}", flush=True)
        minutes = (time.process_time() - started) / 60 / arguments.seeds
        each = ", ".join(f"{score:.0f}" for score in scores)
        rows.append(f"| `{name}` | {statistics.mean(scores):.1f} | {each} | {CORL.get(name, '')} | {minutes:.1f} |")
    print(f"\nAfter {arguments.updates:,} updates, over {arguments.episodes} episodes\n")
    print("| Agent | Normalised score | By seed | CORL | CPU-minutes a seed |\n|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
