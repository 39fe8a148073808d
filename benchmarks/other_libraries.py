"""Files from the real Stable-Baselines3, Tianshou, d3rlpy, Minari, imitation, TorchRL, zarr and LeRobot.

    OTHER/bin/python benchmarks/other_libraries.py write FOLDER [LIBRARY ...]    # where the libraries are installed
    python benchmarks/other_libraries.py check FOLDER

`write` feeds seeded steps to each library, and keeps the episodes that should come back in FOLDER/expected.json.
LeRobot and older releases, such as d3rlpy 1, need environments of their own; their files can share the folder.
`write` does not import lerobot_rl, and `check` imports none of the others.

Replay buffers are written part full, full and wrapped, with one env and with three. The versions checked are
Stable-Baselines3 2.2.1 and 2.9.2, Tianshou 0.5.1 and 2.1.0, TorchRL 0.15, d3rlpy 1.1.1 and 2.8.1, Minari 0.5.4,
imitation 1.0.1, zarr 2.18 and 3.1, and a killed recording of LeRobot 0.7.1.
"""

import argparse
import importlib.metadata
import itertools
import json
import sys
import tempfile
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

CAPACITY = 12  # steps of one env
TIME_LIMIT = 5
FILLS = {"part_full": 8, "full": CAPACITY, "wrapped": 31}


class Step(NamedTuple):
    observation: np.ndarray
    action: np.ndarray
    reward: float
    next_observation: np.ndarray
    terminated: bool
    truncated: bool


class Case(NamedTuple):
    """A file's name, and the episodes that it must give."""

    name: str
    episodes: list[list[Step]]
    options: dict[str, Any] | None = None  # of the import


def play(env: int, count: int) -> list[Step]:
    """An env's first steps. Its values are multiples of 1/64, which every float type holds exactly."""
    random, steps = np.random.default_rng(env), []

    def draw(size: int) -> np.ndarray:
        return (random.integers(-64, 65, size) / 64).astype(np.float32)

    while len(steps) < count:
        length, seen = int(random.integers(2, TIME_LIMIT + 2)), draw(3)
        for time in range(1, min(length, TIME_LIMIT) + 1):
            after, cut = draw(3), time == TIME_LIMIT < length
            steps.append(Step(seen, draw(2), float(draw(1)[0]), after, time == length, cut))
            seen = after
    return steps[:count]


def episodes_of(steps: list[Step]) -> list[list[Step]]:
    stops = [time for time, step in enumerate(steps[:-1], 1) if step.terminated or step.truncated]
    return [steps[start:stop] for start, stop in itertools.pairwise([0, *stops, len(steps)])]


def newest(envs: list[list[Step]], capacity: int = CAPACITY) -> list[list[Step]]:
    return [episode for steps in envs for episode in episodes_of(steps[-capacity:])]


def whole_episodes() -> list[list[Step]]:
    return episodes_of(play(0, 30))[:-1]


def without_final_observations(episodes: list[list[Step]]) -> list[list[Step]]:
    """A terminal step repeats its observation, and any other last step is dropped."""
    kept = [
        [*rest, last._replace(next_observation=last.observation)] if last.terminated else rest
        for *rest, last in episodes
    ]
    return list(filter(None, kept))


def stacked(steps: Any) -> Step:
    return Step(*map(np.array, zip(*steps, strict=True)))


def path_of(episode: list[Step]) -> np.ndarray:
    return np.array([*(step.observation for step in episode), episode[-1].next_observation])


def in_parts(observation: np.ndarray) -> dict[str, np.ndarray]:
    """`check` joins an observation's parts in the order of their names."""
    return {"arm": observation[..., :2], "gripper": observation[..., 2:]}


def box(size: int) -> Any:
    import gymnasium

    return gymnasium.spaces.Box(-1, 1, (size,), np.float32)


def stable_baselines3(folder: Path) -> Iterator[Case]:
    import gymnasium
    from stable_baselines3.common import buffers, save_util

    kinds = "plain", "dict", "lean"
    for kind, (fill, count), width in itertools.product(kinds, FILLS.items(), (1, 3)):
        envs, shaped = [play(env, count) for env in range(width)], in_parts if kind == "dict" else np.asarray
        if kind == "dict":
            space = gymnasium.spaces.Dict(arm=box(2), gripper=box(1))
            buffer = buffers.DictReplayBuffer(CAPACITY * width, space, box(2), n_envs=width)
        else:
            lean = {"optimize_memory_usage": kind == "lean", "handle_timeout_termination": kind != "lean"}
            buffer = buffers.ReplayBuffer(CAPACITY * width, box(3), box(2), n_envs=width, **lean)
        for row in map(stacked, zip(*envs, strict=True)):
            infos = [{"TimeLimit.truncated": cut} for cut in row.truncated]
            sides = shaped(row.observation), shaped(row.next_observation)
            buffer.add(*sides, row.action, row.reward, row.terminated | row.truncated, infos)
        save_util.save_to_pkl(folder / (name := f"{kind}_{fill}_{width}.pkl"), buffer)
        if kind != "lean":
            yield Case(name, newest(envs))
            continue
        # Here SB3 takes every end as a terminal, and overwrites its next observation, and the oldest step's own.
        for steps in envs:
            for time, step in enumerate(steps):
                if step.terminated or step.truncated:
                    after = step.observation if time < count - 1 else step.next_observation
                    steps[time] = step._replace(next_observation=after, terminated=True, truncated=False)
        yield Case(name, newest(envs, CAPACITY - 1), {"ends": "terminated"})


def tianshou(folder: Path) -> Iterator[Case]:
    import pickle

    from tianshou import data

    kinds = "plain", "nested", "prioritized", "lean"
    for kind, (fill, count), width in itertools.product(kinds, FILLS.items(), (1, 3)):
        envs = [play(env, count - env) for env in range(width)]  # so that each ring stands elsewhere
        options = {"prioritized": {"alpha": 0.6, "beta": 0.4}, "lean": {"ignore_obs_next": True}}.get(kind, {})
        prefix, shaped = "Prioritized" if kind == "prioritized" else "", in_parts if kind == "nested" else np.asarray
        if width == 1:
            buffer = getattr(data, f"{prefix}ReplayBuffer")(CAPACITY, **options)
        else:
            buffer = getattr(data, f"{prefix}VectorReplayBuffer")(CAPACITY * width, width, **options)
        for time in range(count):
            live = [env for env, steps in enumerate(envs) if time < len(steps)]
            row = stacked(envs[env][time] for env in live)
            sides = {"obs": shaped(row.observation), "obs_next": shaped(row.next_observation)}
            outcome = {"rew": row.reward, "terminated": row.terminated, "truncated": row.truncated}
            info = {"env_id": np.array(live), "note": np.array(["text"] * len(live), object)}
            buffer.add(data.Batch(**sides, act=row.action, **outcome, info=info), buffer_ids=live)
        expected = without_final_observations(newest(envs)) if kind == "lean" else newest(envs)
        (folder / (name := f"{kind}_{fill}_{width}.pkl")).write_bytes(pickle.dumps(buffer))
        yield Case(name, expected)
        buffer.save_hdf5(str(folder / (name := f"{kind}_{fill}_{width}.hdf5")))
        yield Case(name, expected)


def torchrl(folder: Path) -> Iterator[Case]:
    import torch
    from tensordict import TensorDict
    from torchrl import data

    def tensordict_of(steps: list[Step]) -> Any:
        row = stacked(steps)
        outcome = {"reward": row.reward.astype("f4"), "terminated": row.terminated, "truncated": row.truncated}
        outcome = {key: value[:, None] for key, value in outcome.items()}
        outcome |= {"done": outcome["terminated"] | outcome["truncated"], "observation": row.next_observation}
        return TensorDict({"observation": row.observation, "action": row.action, "next": outcome}, [len(steps)])

    storages = {"memmap": data.LazyMemmapStorage, "tensor": data.LazyTensorStorage}
    for kind, (fill, count), width in itertools.product(storages, FILLS.items(), (1, 3)):
        envs = [play(env, count) for env in range(width)]
        batch = torch.stack(list(map(tensordict_of, envs))) if width > 1 else tensordict_of(envs[0])
        buffer = data.TensorDictReplayBuffer(storage=storages[kind](CAPACITY * width, ndim=batch.ndim))
        for piece in batch.split(4, -1):
            buffer.extend(piece)
        buffer.dumps(folder / (name := f"{kind}_{fill}_{width}"))
        yield Case(name, newest(envs))
        if kind == "tensor":
            torch.save(buffer, folder / f"{name}.pt")
            yield Case(f"{name}.pt", newest(envs))

    # As a collector's batches are usually stored: flattened, so that the envs take turns.
    envs = [play(env, 12) for env in range(3)]
    batch = torch.stack(list(map(tensordict_of, envs)))
    trajectories = [[100 * env + n for n, part in enumerate(episodes_of(envs[env])) for _ in part] for env in range(3)]
    batch["collector", "traj_ids"] = torch.tensor(trajectories)
    buffer = data.TensorDictReplayBuffer(storage=data.LazyTensorStorage(50))
    for piece in batch.split(4, -1):
        buffer.extend(piece.reshape(-1))
    buffer.dumps(folder / "collected")
    yield Case("collected", newest(envs))

    saved = {"rollout.pt": batch[0], "parallel_rollout.pt": batch, "state_dict.pt": buffer.state_dict()}
    saved |= {"stacked.pt": TensorDict.lazy_stack(list(batch.clone())), "consolidated.pt": batch[0].consolidate()}
    for name, value in saved.items():
        torch.save(value, folder / name)
        yield Case(name, newest(envs[:1] if name in ("rollout.pt", "consolidated.pt") else envs))


def d3rlpy(folder: Path) -> Iterator[Case]:
    from d3rlpy import dataset

    episodes = whole_episodes()
    row = stacked(itertools.chain(*episodes))
    columns = row.observation, row.action, row.reward, row.terminated
    if not hasattr(dataset, "FIFOBuffer"):
        dataset.MDPDataset(*columns, episode_terminals=row.terminated | row.truncated).dump(str(folder / "flat.h5"))
        yield Case("flat.h5", without_final_observations(episodes))
        return
    for name, seen in {"dataset.h5": row.observation, "tuple.h5": list(in_parts(row.observation).values())}.items():
        with (folder / name).open("w+b") as file:
            dataset.MDPDataset(seen, *columns[1:], timeouts=row.truncated).dump(file)
        yield Case(name, without_final_observations(episodes))
    for fill, count in FILLS.items():
        env = types.SimpleNamespace(observation_space=box(3), action_space=box(2))
        buffer = dataset.create_fifo_replay_buffer(CAPACITY, env=env)
        written = episodes_of(play(0, count))
        for episode in written:
            for step in episode:
                buffer.append(step.observation, step.action, step.reward)
            buffer.clip_episode(episode[-1].terminated)
        with (folder / (name := f"fifo_{fill}.h5")).open("w+b") as file:
            buffer.dump(file)
        # It evicts whole episodes, so it is asked which it still has.
        held = {episode.observations[0].tobytes() for episode in buffer.episodes}
        yield Case(name, without_final_observations([e for e in written if e[0].observation.tobytes() in held]))


def minari(folder: Path) -> Iterator[Case]:
    import os

    os.environ["MINARI_DATASETS_PATH"] = str(folder)
    import gymnasium
    import minari
    from minari.data_collector import EpisodeBuffer

    spaces = gymnasium.spaces
    kinds = {
        "plain": (box(3), np.asarray, box(2), np.asarray),
        "dict": (spaces.Dict(arm=box(2), gripper=box(1)), in_parts, box(2), np.asarray),
        "tuple": (box(3), np.asarray, spaces.Tuple([box(1), box(1)]), lambda a: (a[:, :1], a[:, 1:])),
    }
    for kind, stored in itertools.product(kinds, ("hdf5", "arrow", "parquet")):
        observation_space, shape_observation, action_space, shape_action = kinds[kind]
        buffers = []
        for number, episode in enumerate(whole_episodes()):
            row, seen = stacked(episode), path_of(episode)
            outcome = {"rewards": row.reward, "terminations": row.terminated, "truncations": row.truncated}
            given = {"observations": shape_observation(seen), "actions": shape_action(row.action), **outcome}
            buffers.append(EpisodeBuffer(number, seed=number, infos={"height": seen[:, 0]}, **given))
        described = {"observation_space": observation_space, "action_space": action_space}
        minari.create_dataset_from_buffers(name := f"{kind}_{stored}-v0", buffers, data_format=stored, **described)
        yield Case(name, whole_episodes())


def imitation(folder: Path) -> Iterator[Case]:
    import pickle

    from imitation.data import rollout, serialize
    from imitation.data.types import TrajectoryWithRew

    # Its `terminal` is set for a time limit too, so only the lengths tell; a terminal at the limit cannot be told.
    episodes = [episode for episode in whole_episodes() if episode[-1].truncated or len(episode) < TIME_LIMIT]
    trajectories = [TrajectoryWithRew(path_of(e), stacked(e).action, None, True, stacked(e).reward) for e in episodes]
    serialize.save(folder / "arrow", trajectories)
    yield Case("arrow", episodes)
    for name, value in {
        "trajectories": trajectories,
        "transitions": rollout.flatten_trajectories_with_rew(trajectories),
    }.items():
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(value))
        yield Case(f"{name}.pkl", episodes)


def zarr(folder: Path) -> Iterator[Case]:
    """In Diffusion Policy's layout, which does not say how episodes end."""
    import zarr

    episodes = [[step._replace(terminated=False) for step in episode] for episode in whole_episodes()]
    row = stacked(itertools.chain(*episodes))
    arrays = {"data/state": row.observation, "data/action": row.action, "data/reward": row.reward}
    arrays["meta/episode_ends"] = np.cumsum(list(map(len, episodes)))
    formats = [{}] if zarr.__version__ < "3" else [{"zarr_format": 2}, {"zarr_format": 3}]
    for chosen, suffix in itertools.product(formats, (".zarr", ".zarr.zip")):
        path = folder / f"format_{chosen.get('zarr_format', 2)}{suffix}"
        store = zarr.storage.ZipStore(str(path), mode="w") if suffix.endswith("zip") else str(path)
        for key, values in arrays.items():
            zarr.array(values, chunks=(16, *values.shape[1:]), store=store, path=key, **chosen)
        if not isinstance(store, str):
            store.close()
        yield Case(path.name, without_final_observations(episodes))


def lerobot(folder: Path) -> Iterator[Case]:
    """A recording whose process dies after its last episode, before any Parquet file is finished."""
    import os

    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    episodes = [episode for episode in whole_episodes() if episode[-1].terminated]
    sizes = {"observation.state": 3, "action": 2, "next.reward": 1}
    features = {key: {"dtype": "float32", "shape": (size,), "names": None} for key, size in sizes.items()}
    if not (child := os.fork()):
        dataset = LeRobotDataset.create("lab/killed", 10, features=features, root=folder / "killed")
        for episode in episodes:
            for step in episode:
                values = step.observation, step.action, np.float32([step.reward])
                dataset.add_frame(dict(zip(sizes, values, strict=True)) | {"task": "Reach"})
            dataset.save_episode()
        os._exit(0)
    os.waitpid(child, 0)
    yield Case("killed", without_final_observations(episodes), {"partial": True, "ends": "terminated"})


LIBRARIES = {
    case.__name__: case for case in (stable_baselines3, tianshou, torchrl, d3rlpy, minari, imitation, zarr, lerobot)
}


def as_numbers(episode: list[Step]) -> dict[str, Any]:
    rows = [[*step.observation, *step.action, step.reward, *step.next_observation] for step in episode]
    return {"sixty_fourths": (64 * np.array(rows)).astype(int).tolist(), "terminal": episode[-1].terminated}


def write(folder: Path, libraries: list[str]) -> None:
    listing = folder / "expected.json"
    expected = json.loads(listing.read_text()) if listing.exists() else {}
    for library in libraries:
        own = folder / f"{library}-{importlib.metadata.version(library)}"
        own.mkdir(parents=True)
        for name, episodes, options in LIBRARIES[library](own):
            expected[f"{own.name}/{name}"] = {"options": options or {}, "episodes": list(map(as_numbers, episodes))}
        listing.write_text(json.dumps(expected, separators=(",", ":")) + "\n")


def loaded_episodes(path: Path, cache: Path, options: dict[str, Any]) -> list[dict[str, Any]]:
    """As `as_numbers` gives them."""
    import torch

    import lerobot_rl as lr

    episodes = []
    for episode in lr.load_dataset(path, root=cache, **options).episodes():
        now, later = (
            [side[key] for key in sorted(side.keys())]
            for side in (episode["observation"], episode["next", "observation"])
        )
        rows = torch.cat([*now, episode["action"], episode["next", "reward"], *later], dim=1)
        episodes.append({"sixty_fourths": (64 * rows).tolist(), "terminal": bool(episode["next", "terminated"][-1])})
    return episodes


def same_episodes(found: list[dict[str, Any]], expected: list[dict[str, Any]]) -> bool:
    """In any order, since envs that ran side by side have none."""

    def ordered(episodes: list[dict[str, Any]]) -> list[Any]:
        return sorted((episode["sixty_fourths"], episode["terminal"]) for episode in episodes)

    return ordered(found) == ordered(expected)


def check(folder: Path) -> int:
    import lerobot_rl as lr

    expected, failed = json.loads((folder / "expected.json").read_text()), 0
    with tempfile.TemporaryDirectory() as cache:
        for name, case in expected.items():
            try:
                found = loaded_episodes(folder / name, Path(cache), case["options"])
                fault = None if same_episodes(found, case["episodes"]) else "it differs"
            except lr.LeRobotRLError as error:
                fault = str(error)
            if fault:
                failed += 1
                print(f"{name}: {fault}")
    print(f"{len(expected) - failed} passed, {failed} failed")
    return failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=["write", "check"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("libraries", nargs="*", default=list(LIBRARIES)[:-1], help=", ".join(LIBRARIES))
    arguments = parser.parse_args()
    if arguments.job == "write":
        write(arguments.folder.absolute(), arguments.libraries)
    else:
        sys.exit(bool(check(arguments.folder)))
