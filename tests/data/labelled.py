"""Small datasets whose episodes can be told apart, and what is served of them."""

import pickle

import numpy as np

import lerobot_rl as lr

LENGTH = 6


def episode(tag, task="lift"):
    """Without a final observation, so the options decide whether its last step is kept."""
    states = np.stack([np.full(LENGTH, tag), np.arange(LENGTH)], 1).astype("f4")
    actions = np.random.default_rng(tag).random((LENGTH, 1), "f4")
    return {"observations": {"state": states, "force": states[:, :1] + 1}, "actions": actions, "task": task}


def save(path, episodes):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps([each if isinstance(each, dict) else episode(each) for each in episodes]))
    return path


def save_each(folder, episodes):
    """A file for each, in place of any that were there."""
    for old in folder.glob("episode_*.pkl"):
        old.unlink()
    for number, each in enumerate(episodes):
        save(folder / f"episode_{number}.pkl", [each])
    return folder


def tags(source, **options):
    dataset = source if isinstance(source, lr.ExperienceReplay) else lr.load_dataset(source, **options)
    return [int(each["observation", "state"][0, 0]) for each in dataset.episodes()]


def logs_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*lerobot_rl.labels"))


def set_writable(folder, writable):
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o755 if writable else 0o555)
