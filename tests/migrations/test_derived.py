import shutil

import pytest
import torch

import lerobot_rl as lr
from tests.paths import FIXTURES

TWICE = ("observation", "twice")


def fixture(name, tmp_path):
    return lr.ExperienceReplay(shutil.copytree(FIXTURES / name, tmp_path / "buffer"))


def twice(seen):
    return 2 * seen["observation", "state"]


def assert_twice(replay):
    for side in (replay[:], replay[:]["next"]):
        assert torch.equal(side[TWICE], twice(side))


def test_a_column_of_version_1_is_converted_once_and_served(tmp_path):
    replay = fixture("buffer_v1", tmp_path)
    for _ in range(2):
        opened = lr.ExperienceReplay(replay.root, read_only=True)
        opened.derive(TWICE, producer="twice")
        assert_twice(opened)


def test_a_column_of_version_1_gives_way_to_its_function(tmp_path):
    replay = fixture("buffer_v1", tmp_path)
    replay.derive(TWICE, lambda seen: 3 * seen["observation", "state"], producer="twice")
    assert torch.equal(replay[:][TWICE], 3 * replay[:]["observation", "state"])


@pytest.mark.parametrize("name", ["steps.bin", "finals.bin"])
@pytest.mark.parametrize("change", [lambda data: data[:-4], lambda data: bytes(len(data))])
def test_a_column_of_version_1_that_cannot_be_trusted_is_computed_again(tmp_path, name, change):
    replay = fixture("buffer_v1", tmp_path)
    path = next(replay.root.glob(f"derived/*/{name}"))
    path.write_bytes(change(path.read_bytes()))
    replay.derive(TWICE, twice, producer="twice")
    assert_twice(replay)


def test_a_column_of_version_2_opens_whole(tmp_path):
    replay = fixture("buffer_v1", tmp_path)
    shutil.rmtree(replay.root / "derived")
    shutil.copytree(FIXTURES / "derived_v2", replay.root / "derived")
    replay.derive(TWICE, producer="twice")
    assert_twice(replay)
