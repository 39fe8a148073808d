"""One random dataset, in every layout and spelling, gives one buffer."""

import numpy as np
import pytest

import lerobot_rl as lr
from lerobot_rl.testing.episodes import assert_same
from tests.layouts import LAYOUTS, Habits, expected_steps, random_dataset


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.__name__)
def test_every_layout_and_spelling_gives_the_same_buffer(tmp_path, layout, monkeypatch):
    monkeypatch.setattr("lerobot_rl.data.rules.ends.CHUNK_BYTES", 500)  # so that episodes span several chunks
    for seed in range(10):
        random = np.random.default_rng([seed, LAYOUTS.index(layout)])
        dataset = random_dataset(random)
        path = layout(tmp_path / f"données, essai {seed}.pkl", dataset, Habits(random))
        loaded = lr.load_dataset(path)
        assert_same(loaded[:], expected_steps(dataset, finals="without_next" not in layout.__name__))
        assert set(loaded[0]["observation"].keys()) == {"state", "image"}
