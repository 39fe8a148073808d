"""Cloning the human demonstrations of PushT: each seed's curve of the mean best reward, over 50 unseen starts.

    python benchmarks/pusht.py pusht_cchi_v7_replay.zarr [--seeds 0 1 2] [OPTION=VALUE ...]
    python benchmarks/pusht.py pusht_cchi_v7_replay.zarr --images --experiment flow_gpu

It needs the pusht extra. Each run has one thread. The score that counts is the last checkpoint's, and the times
include the evaluations.

The manual's run from state adds `eval.every=null`. That from images adds `--images agent.history=1 agent.draws=4
batch_size=64 offline_steps=30000 eval.every=10000`. Success is covering 95% of the goal.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch

import lerobot_rl as lr
from lerobot_rl.cli.config.compose import compose
from lerobot_rl.runs.options import TrainOptions
from lerobot_rl.runs.plan import Objects
from lerobot_rl.runs.training_run import run_training

STATE = ("observation", "state")
FROM_IMAGES = ["env=gym", "env.id=gym_pusht:gym_pusht/PushT-v0", "+env.obs_type=pixels_agent_pos", "dataset.keys=null"]
FROM_IMAGES += ["agent.relative=true", "agent.angles=[]"]


def with_block_hidden(source: str, folder: Path) -> Path:
    """A copy with the frames, whose state is only the pusher's position, as the env has it beside its camera."""
    dataset = lr.load_dataset(source, keys={"keypoint": None, "n_contacts": None})
    with lr.ExperienceReplay(folder, len(dataset)) as copy:
        for episode in dataset.episodes():
            copy.extend(episode.update({key: episode[key][:, :2] for key in (STATE, ("next", *STATE))}))
    return folder


def curve_of(seed: int, folder: Path, arguments: list[str]) -> list[dict[str, float]]:
    options = compose(TrainOptions, ["eval.every=5000", *arguments, f"seed={seed}", f"output_dir={folder}"])
    wall, cpu, curve = time.perf_counter(), time.process_time(), []

    def note(row: dict[str, float]) -> None:
        if "pc_success" in row:
            point = {
                "seed": seed,
                "updates": row["step"],
                "best_reward": json.loads((folder / "eval.json").read_text())["avg_max_reward"],
                "pc_success": row["pc_success"],
                "wall_minutes": (time.perf_counter() - wall) / 60,
                "cpu_minutes": (time.process_time() - cpu) / 60,
            }
            curve.append(point)
            print(json.dumps({name: round(value, 3) for name, value in point.items()}), flush=True)

    run_training(options, Objects(callback=note))
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--experiment", default="pusht_flow")
    parser.add_argument("--images", action="store_true", help="see the block only through the camera")
    parser.add_argument("--keep", type=Path, help="a folder for the runs, which are otherwise deleted")
    given, options = parser.parse_known_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        dataset = with_block_hidden(given.dataset, Path(scratch, "data")) if given.images else given.dataset
        arguments = [f"experiment={given.experiment}", f"dataset.path={dataset}", "eval.videos=0"]
        arguments += [*FROM_IMAGES, *options] if given.images else options
        runs = given.keep or Path(scratch)
        last = [curve_of(seed, runs / f"seed_{seed}", arguments)[-1] for seed in given.seeds]
    reward, success = (statistics.fmean(point[name] for point in last) for name in ("best_reward", "pc_success"))
    print(f"At the last checkpoint, over {len(last)} seeds: best reward {reward:.3f}, success {success:.0f}%.")


if __name__ == "__main__":
    main()
