"""A seeded fuzz of the rules, and of the metadata that we parse: each case loads or gets one of our errors."""

import contextlib
import copy
import json
import os

import numpy as np
import pytest

import lerobot_rl as lr
from lerobot_rl.data.episodes import read_episodes
from lerobot_rl.data.options import ImportOptions, Report
from lerobot_rl.data.readers.structures import recordings_in
from lerobot_rl.data.rules.importer import Importer
from tests.layouts import flat, save_hdf5
from tests.lerobot_datasets import write_v3

CASES = int(os.environ.get("FUZZ_CASES", "600"))
KEYS = (
    "obs observation obs._index_0 obs._index_1 obs.image obs.points action reward discount step_type valids terminals"
)
KEYS += " is_first is_last is_terminal next_obs desired_goal achieved_goal infos.task.success timestamp task episode"
KEYS += " robot0_eef_pos robot0_eef_rot_axis_angle robot0_gripper_width per_episode.judgement"
OPTIONS = [
    *({name: value} for name in ("late", "early") for value in ([], ["reward"], ["action", "reward"])),
    *({"episode_length": length} for length in (1, 4, 99)),
    *({"chunks": True}, {"chunks": False}, {"action_from": "state"}, {"bgr": True}, {"image_max": 1}),
    *({"fps": 10, "relative": []}, {"success": True}),
]
ODD_JSON = [
    None,
    "",
    "{",
    "{0}",
    "../x",
    "{a.b}",
    -1,
    1e308,
    [],
    {},
    [[]],
    {"id": 3},
    '{"id": []}',
    '{"kwargs": 1}',
    "[1]",
]


def column(random, rows):
    rows = max(rows + random.choice([0] * 12 + [1, -1]), 0)
    shape = (rows, *[(), (), (), (1,), (2,), (2,), (4, 2), (4, 4, 3)][random.integers(8)])
    values = [
        random.random(shape),
        random.random(shape) < 0.2,
        random.integers(0, 3, shape),
        np.zeros(shape),
        np.cumsum(random.random(shape), axis=0) / 10,
    ][random.integers(5)]
    if rows and values.dtype.kind == "f" and random.random() < 0.3:
        values[random.choice([0, -1])] = random.choice([0, np.nan, np.inf])
    odd = [values, list(values), [None, *values[1:]], [*values[:-1], None], b"\xff\xfe", "text", 1.5, None]
    return odd[random.choice([0] * 20 + list(range(len(odd))))]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_any_mix_of_marks_fillers_and_options():
    loaded = 0
    for seed in range(CASES):
        random = np.random.default_rng(seed)
        rows = int(random.choice([0, 1, 2, 3, 8, 8, 8, 24, 24]))
        names = [
            "obs",
            *["action"] * (random.random() < 0.9),
            "reward",
            *random.choice(KEYS.split(), random.integers(4)),
        ]
        episodes = [{name: column(random, rows) for name in names}]
        episodes[0]["reward"] = np.where(np.arange(rows), 1, random.choice([0, 1, np.nan]))
        value = episodes * int(random.choice([1, 3, 33])) if random.random() < 0.5 else episodes[0]
        options = ImportOptions.of(**OPTIONS[random.integers(len(OPTIONS))] if random.random() < 0.5 else {})
        try:
            found = recordings_in(value, "fuzz", "pickle", options)
            loaded += bool(list(Importer(found.copy, options, Report())))
        except lr.LeRobotRLError:
            continue
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    assert CASES / 10 < loaded < CASES * 0.9


def mutations(about, random):
    for _ in range(CASES // 10):
        changed = parent = copy.deepcopy(about)
        key = random.choice(list(parent))
        while isinstance(parent[key], dict) and parent[key] and random.random() < 0.8:
            parent = parent[key]
            key = random.choice(list(parent))
        parent[key] = ODD_JSON[random.integers(len(ODD_JSON))]
        yield changed


def minari(root):
    spec = {"id": "Pendulum-v1", "kwargs": {"g": 9}, "max_episode_steps": 6, "entry_point": "a.b:C"}
    about = {"env_spec": json.dumps(spec), "eval_env_spec": None, "ref_min_score": 0, "ref_max_score": 1}
    (root / "metadata.json").write_text(json.dumps(about))
    return save_hdf5(root / "main_data.hdf5", {"episode_0": flat()}), root / "metadata.json"


def lerobot(root):
    write_v3(root, [5, 5], files=[0, 1])
    return root, root / "meta/info.json"


@pytest.mark.parametrize("write", [minari, lerobot])
def test_odd_metadata(tmp_path, write):
    part, path = write(tmp_path)
    loaded = 0
    for changed in mutations(json.loads(path.read_text()), np.random.default_rng(0)):
        path.write_text(json.dumps(changed))
        with contextlib.suppress(lr.LeRobotRLError):
            loaded += bool(list(read_episodes([part], ImportOptions())))
    assert 0 < loaded < CASES // 10
