"""One dataset, written the ways that other projects write theirs."""

import collections
import gzip
import io
import json
import pickle

import h5py
import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from tensordict import TensorDict

Episode = collections.namedtuple("Episode", "states images actions rewards terminal")


def random_dataset(random, size=(6, 8)):
    """Episodes with T + 1 observations. Two hit the time limit of 7 steps, and the others end earlier."""
    lengths = random.permutation([7, 7, *random.integers(1, 7, size=3)])
    return [
        Episode(
            random.normal(size=(length + 1, 5)).astype("f4"),
            random.integers(256, size=(length + 1, 3, *size), dtype="u1"),
            random.normal(size=(length, 2)).astype("f4"),
            random.normal(size=length).astype("f4"),
            terminal=length < 7,
        )
        for length in lengths
    ]


def expected_steps(dataset, *, finals=True):
    """The buffer's contents. Without `finals`, the file lacks the observation after each last action."""
    episodes = []
    for number, (states, images, actions, rewards, terminal) in enumerate(dataset):
        seen = TensorDict({"state": states, "image": images}, [len(states)])
        if not finals:
            seen = torch.cat([seen[:-1], seen[-2:-1]]) if terminal else seen[:-1]
        length = len(seen) - 1
        last = (torch.arange(length) == length - 1)[:, None]
        outcome = {"done": last, "terminated": last & bool(terminal), "truncated": last & (not terminal)}
        outcome |= {"observation": seen[1:], "reward": rewards[:length, None]}
        stamps = {"episode": torch.full((length,), number), "frame_id": torch.arange(length)}
        episodes.append(
            TensorDict({"observation": seen[:-1], "action": actions[:length], "next": outcome, **stamps}, [length])
        )
    return torch.cat(episodes)


class Habits:
    """One author's spellings and dtypes."""

    def __init__(self, random):
        def pick(*choices):
            return choices[random.integers(len(choices))]

        self.observation, self.next = pick(
            ("observations", "next_observations"),
            ("obs", "next_obs"),
            ("Observation", "nextObservation"),
            ("obs", "obs_next"),
        )
        self.action, self.reward = pick("actions", "action", "ACTIONS"), pick("rewards", "reward", "rew")
        self.state, self.camera = pick("state", "agent_pos"), pick("rgb", "image", "pixels")
        self.floats, self.flags = pick("f4", "f8", ">f8"), pick(bool, "i8", "f4")
        self.scalar_shape, self.channels_last = pick((-1,), (-1, 1)), pick(False, True)
        self.pixels = pick(lambda x: x, lambda x: x / 255, lambda x: x.astype("f4"), lambda x: x.astype("i8"))
        self.wrap = pick(
            lambda x: x,
            np.ndarray.tolist,
            lambda x: torch.tensor(x.astype(x.dtype.newbyteorder("="))),
            np.asfortranarray,
        )
        self.protocol, self.open, self.numpy_1 = pick(0, 1, 2, 3, 4, 5), pick(open, gzip.open), pick(False, True)

    def columns(self, episode, *, finals="next"):
        """`finals` is "next" for next observations, "row" for T + 1 observations, or None."""
        images = self.pixels(episode.images.transpose(0, 2, 3, 1) if self.channels_last else episode.images)
        seen = {self.state: episode.states.astype(self.floats), self.camera: images}
        columns = {self.observation: {key: value if finals == "row" else value[:-1] for key, value in seen.items()}}
        if finals == "next":
            columns[self.next] = {key: value[1:] for key, value in seen.items()}
        rewards = episode.rewards.astype(self.floats).reshape(self.scalar_shape)
        return columns | {self.action: episode.actions.astype(self.floats), self.reward: rewards}

    def flag(self, episode, value=True):
        last = np.arange(len(episode.actions)) == len(episode.actions) - 1
        return (last & value).astype(self.flags).reshape(self.scalar_shape)

    def dump(self, path, value):
        content = pickle.dumps(each_array(self.wrap, value), self.protocol)
        if self.numpy_1 and self.protocol < 4:  # these protocols have no lengths to keep in step
            content = content.replace(b"cnumpy._core.", b"cnumpy.core.")
        with self.open(path, "wb") as file:
            file.write(content)
        return path


def each_array(change, value):
    if isinstance(value, dict):
        return {key: each_array(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [each_array(change, item) for item in value]
    return change(value) if isinstance(value, np.ndarray) and value.ndim else value


def join(parts):
    return (
        {key: join([part[key] for part in parts]) for key in parts[0]}
        if isinstance(parts[0], dict)
        else np.concatenate(parts)
    )


def dotted(tree, separator="."):
    flat = {}
    for key, value in tree.items():
        flat |= (
            {f"{key}{separator}{name}": v for name, v in dotted(value, separator).items()}
            if isinstance(value, dict)
            else {key: value}
        )
    return flat


def save_hdf5(path, tree):
    with h5py.File(path, "w") as file:
        for key, value in dotted(tree, "/").items():
            file.create_dataset(key, data=value, compression="gzip")
    return path


def xarm(path, data, h):
    return h.dump(path, join([h.columns(e) | {"dones": h.flag(e), "masks": 1.0 - h.flag(e, e.terminal)} for e in data]))


def xarm_without_masks(path, data, h):
    return h.dump(path, join([h.columns(e) | {"done": h.flag(e)} for e in data]))


def serl_steps(data, h):
    steps = []
    for episode in data:
        columns = h.columns(episode)
        for t, done in enumerate(h.flag(episode).reshape(-1)):
            step = {key: each_array(lambda x, t=t: x[t : t + 1], columns[key]) for key in (h.observation, h.next)}
            step |= {h.action: columns[h.action][t], h.reward: float(episode.rewards[t])}
            infos = {"succeed": bool(episode.terminal)} if done else {"grasp_penalty": 0}
            steps.append(step | {"dones": done, "masks": 1.0 - done, "infos": infos})
    return steps


def serl(path, data, h):
    return h.dump(path, serl_steps(data, h))


def serl_shards(path, data, h):
    path.mkdir()
    steps = serl_steps(data, h)
    for number, shard in zip((2, 10, 11, 100), (steps[:3], steps[3:9], [], steps[9:]), strict=True):
        h.dump(path / f"transitions_{number}.pkl", shard)
    return path


def glob_of_shards(path, data, h):
    path.mkdir()
    for number, episode in enumerate(data):
        xarm_without_masks(path / f"part{number * 5}.dat", [episode], h)
    return path / "part*.dat"


def d4rl_table(data, h, finals):
    flags = [{"terminals": h.flag(e, e.terminal), "timeouts": h.flag(e, not e.terminal)} for e in data]
    table = join([h.columns(e, finals=finals) | flag for e, flag in zip(data, flags, strict=True)])
    return table | {"metadata": {"policy": {"weight": np.zeros((3, 3))}}}


def d4rl_hdf5(path, data, h):
    return save_hdf5(path, d4rl_table(data, h, "next"))


def d4rl_hdf5_without_next(path, data, h):
    return save_hdf5(path, d4rl_table(data, h, None))


def qlearning_dataset(path, data, h):
    return h.dump(path, join([h.columns(e) | {"terminals": h.flag(e, e.terminal)} for e in data]))


def npz(path, data, h):
    with path.open("wb") as file:
        np.savez_compressed(file, **dotted(d4rl_table(data, h, "next"), "/"))
    return path


def npz_with_dicts(path, data, h):
    with path.open("wb") as file:
        np.savez(file, **d4rl_table(data, h, "next"))
    return path


def trajectories(path, data, h):
    extra = {"env_infos": {"nested": {"x": np.zeros(99)}}, "name": "demo"}
    return h.dump(path, [h.columns(e) | {"terminal": h.flag(e)} | extra for e in data])


def trajectories_with_a_final_row(path, data, h):
    return h.dump(path, {"paths": [h.columns(e, finals="row") | {"terminals": h.flag(e, e.terminal)} for e in data]})


def trajectories_without_next(path, data, h):
    return h.dump(path, [h.columns(e, finals=None) | {"dones": h.flag(e)} for e in data])


def lists_of_steps(path, data, h):
    return h.dump(path, [serl_steps([episode], h) for episode in data])


def softlearning(path, data, h):
    h.open = gzip.open
    countdowns = [np.arange(len(e.actions), dtype="u8")[::-1, None] for e in data]
    table = join([h.columns(e) | {"terminals": h.flag(e, e.terminal)} for e in data])
    return h.dump(path, table | {"episode_index_backwards": join(countdowns)})


def native(array):
    return torch.tensor(array.astype(array.dtype.newbyteorder("=")))


def lerobot_2024_without_next(path, data, h):
    h.observation = "observation"
    rows = [
        h.columns(e, finals=None) | {"next.done": h.flag(e), "episode": np.full(len(e.actions), n)}
        for n, e in enumerate(data)
    ]
    table = each_array(native, dotted(join(rows)))
    table["next.reward"] = table.pop(h.reward)
    torch.save(table, path, _use_new_zipfile_serialization=h.protocol % 2 == 0)
    return path


def early_memmap(path, data, h):
    h.observation, h.next = "observation", "later"
    table = join([h.columns(e) | {"done": h.flag(e)} for e in data])
    table["next"] = {"observation": table.pop("later") | {"reward": table.pop(h.reward), "done": table.pop("done")}}
    TensorDict(each_array(native, table), [len(table[h.action])]).memmap(path / "replay_buffer")
    return path


def minari(path, data, h):
    (path / "data").mkdir(parents=True)
    (path / "data/metadata.json").write_text("{}")
    groups = {
        f"episode_{5 * n}": h.columns(e, finals="row")
        | {"terminations": h.flag(e, e.terminal), "truncations": h.flag(e, not e.terminal)}
        | {"infos": {"success": np.zeros(len(e.states), bool)}}
        for n, e in enumerate(data)
    }
    save_hdf5(path / "data/main_data.hdf5", groups)
    return path


def robomimic(path, data, h):
    groups = {
        f"demo_{5 * n}": h.columns(e) | {"dones": h.flag(e), "states": np.zeros((len(e.actions), 9))}
        for n, e in enumerate(data)
    }
    return save_hdf5(path, {"data": groups, "mask": {"train": np.array([b"demo_0"])}})


def lerobot_v2_without_next(path, data, h):
    (path / "meta").mkdir(parents=True)
    (path / "data").mkdir()
    for number, e in enumerate(data):
        frames = []
        for image in e.images[:-1]:
            PIL.Image.fromarray(image.transpose(1, 2, 0)).save(file := io.BytesIO(), "PNG")
            frames.append({"bytes": file.getvalue(), "path": "frame.png"})
        table = {"observation.state": e.states[:-1].tolist(), "observation.image": frames, "action": e.actions.tolist()}
        table |= {"next.reward": e.rewards, "next.done": h.flag(e).reshape(-1), "episode_index": [number] * len(frames)}
        pq.write_table(pa.table(table), path / f"data/{number:06d}.parquet")
    info = {"codebase_version": "v2.0", "fps": 10, "data_path": "data/{episode_index:06d}.parquet", "features": {}}
    (path / "meta/info.json").write_text("\ufeff" + json.dumps(info | {"total_episodes": len(data)}), encoding="utf-8")
    lines = [json.dumps({"episode_index": number, "length": len(e.actions)}) for number, e in enumerate(data)]
    (path / "meta/episodes.jsonl").write_text("\r\n".join(lines) + "\r\n\r\n")
    return path


LAYOUTS = [
    *(xarm, xarm_without_masks, serl, serl_shards, glob_of_shards, d4rl_hdf5, d4rl_hdf5_without_next),
    *(qlearning_dataset, npz, npz_with_dicts, trajectories, trajectories_with_a_final_row, trajectories_without_next),
    *(
        lists_of_steps,
        softlearning,
        lerobot_2024_without_next,
        early_memmap,
        minari,
        robomimic,
        lerobot_v2_without_next,
    ),
]


def save(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps(value))
    return path


def flat(length=6, **changes):
    """A small clean file: one episode whose observation counts up. None removes a key."""
    seen = np.arange(length + 1, dtype="f4")[:, None] * np.ones(2, "f4")
    table = {
        "observations": seen[:-1].copy(),
        "next_observations": seen[1:].copy(),
        "actions": np.zeros((length, 2), "f4"),
    }
    table |= {"rewards": np.ones(length), "dones": np.arange(length) == length - 1}
    return {key: value for key, value in (table | changes).items() if value is not None}


def unpaired(length=6, **changes):
    """The same without next observations."""
    return flat(length, next_observations=None, **changes)


def rows(*marked, length=6):
    return np.isin(np.arange(length), marked)


def outline(dataset):
    return [(len(e), "terminated" if e["next", "terminated"][-1] else "truncated") for e in dataset.episodes()]


def report(dataset):
    return "\n".join(dataset.metadata["import"])


class Calls:
    """Pickles as a call of any function."""

    def __init__(self, function, *arguments, state=None):
        self.recipe = (function, arguments) if state is None else (function, arguments, state)

    def __reduce__(self):
        return self.recipe
