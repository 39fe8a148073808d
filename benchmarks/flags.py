"""How many planted faults `table()` flags, and how many untouched episodes, beside what length alone would tell.

python benchmarks/flags.py pusht pusht_cchi_v7_replay.zarr     human demonstrations, whose actions are positions
python benchmarks/flags.py joints FOLDER                       the scripted operator with a leader, on the emulator
python benchmarks/flags.py moves FOLDER                        the same operator, whose actions are displacements

The emulator's recording is made in FOLDER, unless it is there. Each way of each fault is planted in another tenth
of the episodes, in a copy of its own. Only the cameras' faults have the frames copied, unless --frames is given.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch

import lerobot_rl as lr
from lerobot_rl.cli import main as cli
from lerobot_rl.emulator.server import Emulator
from lerobot_rl.testing.spoiling import FAULTS, buffer_of, rows_of, spoiled

DRIVERS = {"joints": ["env.control=joints", "env.fps=30", "teleop=scripted"], "moves": ["teleop=scripted"]}


def record(folder: Path, kind: str, count: int) -> None:
    with Emulator(lockstep=True, image_size=48) as arm, tempfile.TemporaryDirectory() as scratch:
        calibration = arm.calibrate(Path(scratch, "arm.json"))
        options = [f"port={arm.port}", f"calibration={calibration}", "timeout=2", "max_frame_age=60", "reset_pause=0"]
        options += ["cameras.front=emulator", "cameras.wrist=emulator", "image_size=48"]
        arguments = ["env=robot", *(f"env.{option}" for option in options), *DRIVERS[kind]]
        assert cli.main(["record", *arguments, f"episodes={count}", f"output_dir={folder}"]) == 0


def table_of(episodes, frames: bool):
    with buffer_of({key: each for key, each in rows.items() if frames or each.ndim < 4} for rows in episodes) as replay:
        return replay.table()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=["pusht", "joints", "moves"])
    parser.add_argument("path", type=Path)
    parser.add_argument("--episodes", type=int, default=100, help="to record")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--frames", action="store_true")
    parser.add_argument("--only", nargs="+", default=list(FAULTS))
    given = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if given.kind != "pusht" and not given.path.exists():
        record(given.path, given.kind, given.episodes)
    dataset = lr.load_dataset(
        given.path, **{"keys": {"keypoint": None, "n_contacts": None}} if given.kind == "pusht" else {}
    )
    clean = dataset.table()
    print(f"{len(clean)} episodes of {clean['steps'].min()} to {clean['steps'].max()} steps. Flagged as they are:")
    print(clean["why"][clean["why"] != ""].to_string())
    episodes = list(map(rows_of, dataset.episodes()))
    without_frames = [{key: each for key, each in rows.items() if each.ndim < 4} for rows in episodes]
    random = np.random.default_rng(given.seed)
    results = []
    print("| Fault | Planted as | Flagged | As that | Long or short | Untouched, flagged |\n|---|---|---|---|---|---|")
    for flag in given.only:
        for way, fault in FAULTS[flag].items():
            frames = given.frames or "camera" in way
            chosen = 1 + random.choice(len(episodes) - 1, round(len(episodes) / 10), replace=False)
            source = episodes if frames else without_frames
            planted = spoiled(source, chosen, fault, is_velocity=given.kind == "moves", seed=given.seed)
            flags = table_of(planted, frames)["flags"]
            found = flags[chosen]
            by_length = found.map(lambda own: bool({"long", "short"} & set(own)))
            row = [
                found.map(bool),
                found.map(lambda own, flag=flag: flag in own),
                by_length,
                flags.drop(chosen).map(bool),
            ]
            results.append([each.mean() for each in row])
            print(f"| {flag} | {way} | {' | '.join(f'{share:.0%}' for share in results[-1])} |", flush=True)
    print(f"| all | | {' | '.join(f'{share:.1%}' for share in np.mean(results, 0))} |")
    print(f"At most {np.max(results, 0)[-1]:.1%} of the untouched episodes were flagged.")


if __name__ == "__main__":
    main()
