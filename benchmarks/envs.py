"""The simulators' speed and their experts' scores; and, given its buffer.pkl, xarm_lift beside xarm_lift_medium.

python benchmarks/envs.py [BUFFER.pkl]

Speeds are steps per second of CPU time, with the resets and the expert. The comparison replays two episodes' actions
from the recorded start of the hand. The data lacks the cube's position, so that was estimated from the first frame, and
ranges are over five starts within 1 mm of the estimate on each axis.
"""

import contextlib
import sys
import time

import numpy as np
import torch

import lerobot_rl as lr
from lerobot_rl.testing.xarm import IMAGE, RECORDED_CUBES, STATE, replay


def speed(name, episodes, **options):
    """Steps per second of CPU time, with the resets and the expert."""
    with contextlib.closing(lr.make_env(name, **options)) as env:
        env.reset()
        start = time.process_time()
        steps = sum(map(len, lr.rollout(env, lr.make_expert(name), episodes, seed=0)))
        return steps / (time.process_time() - start)


def experts():
    print("| Env | Successes in 50 | Steps/s without cameras | With cameras at the default size |\n|---|---|---|---|")
    for name in ("so101_lift", "xarm_lift", "xarm_push", "panda_pick"):
        rows = lr.eval_policy(lr.make_env(name, cameras=False), lr.make_expert(name), 50)["episodes"]
        rates = f"{speed(name, 10, cameras=False):.0f} | {speed(name, 3, cameras=True):.0f}"
        print(f"| `{name}` | {sum(row['success'] for row in rows)} | {rates} |", flush=True)


def xarm(path):
    """Replays the first two episodes' actions, from five starts of the cube within 1 mm of where it seems to be."""
    blind, seeing = (lr.make_env("xarm_lift", cameras=cameras).gymnasium_env for cameras in (False, True))
    nudges = [(0, 0, 0), *((x, y, 0) for x in (-0.001, 0.001) for y in (-0.001, 0.001))]
    for episode, cube in zip(lr.load_dataset(path).episodes(), RECORDED_CUBES, strict=False):
        real, earned, rows = episode["next"][STATE].numpy(), episode["next", "reward"], []
        for start in np.add(cube, nudges):
            states, rewards = replay(blind, episode, start)
            frame = seeing.reset(options={"hand": episode[STATE][0, :3].numpy(), "cube": start})[0]["image"]
            difference = np.abs(frame - episode[IMAGE][0].permute(1, 2, 0).numpy().astype(int)).mean()
            distance = np.linalg.norm(states[:, :3] - real[:, :3], axis=1).mean()
            rows.append((distance, difference, rewards[rewards > 1].mean(), rewards.sum()))
        print(f"Episode {episode['episode'][0]}: recorded {earned[earned > 1].mean():.3f} and {earned.sum():.1f}")
        for name, values in zip(("distance", "frame", "rewards above 1", "return"), np.transpose(rows), strict=True):
            print(f"  {name}: {values.min():.3f} to {values.max():.3f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    experts()
    for path in sys.argv[1:]:
        xarm(path)
