"""Episodes whose frames are too many to hold give the same results as small ones, in bounded memory."""

import tracemalloc

import h5py
import numpy as np
import pytest

import lerobot_rl as lr
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.inspection.details import write_film
from lerobot_rl.inspection.summary import summarise
from lerobot_rl.testing import videos
from lerobot_rl.testing.episodes import assert_same
from tests.layouts import flat, save

LENGTH, HEIGHT, WIDTH = 400, 95, 127
FRAMES = videos.moving(LENGTH + 1, HEIGHT, WIDTH)


def shrink_limits(patch, limit):
    """As if frames were far larger."""
    for name in (
        "data.rules.cameras.EAGER_BYTES",
        "data.rules.ends.CHUNK_BYTES",
        "data.rules.lazy.BATCH_BYTES",
        "data.exporters.lerobot._BYTES_PER_ROW_GROUP",
        "media.encoded._BATCH_BYTES",
        "store.journal._READ_BYTES",
        "store.verify._BLOCK_BYTES",
    ):
        patch.setattr(f"lerobot_rl.{name}", limit)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    with h5py.File(folder / "hdf5", "w") as file:
        file["observations"], file["actions"] = FRAMES, np.zeros((LENGTH, 2), "f4")
    lr.convert(folder / "hdf5", folder / "buffer", format="buffer", fps=10)
    lr.convert(folder / "hdf5", folder / "video", format="lerobot", fps=10)
    return folder


JOBS = {
    "inspect": lambda source, out: summarise("data", [source], ImportOptions(), 1),
    "film": lambda source, out: write_film(lr.load_dataset(source), 0, out.with_suffix(".mp4"), 48),
    "crop": lambda source, out: lr.convert(source, out, crop=[1, 0, HEIGHT - 1, WIDTH]),
    "video": lambda source, out: lr.convert(source, out, format="lerobot", fps=10),
    "images": lambda source, out: lr.convert(source, out, format="lerobot", fps=10, video=False),
    "xarm": lambda source, out: lr.convert(source, out, format="xarm"),
}


@pytest.mark.parametrize(
    ("source", "job"),
    [
        *(("video", job) for job in JOBS),
        ("buffer", "inspect"),
        ("buffer", "film"),
        ("buffer", "video"),
        ("hdf5", "crop"),
    ],
)
def test_far_less_than_an_episodes_frames_is_held(sources, tmp_path, monkeypatch, source, job):
    shrink_limits(monkeypatch, 200_000)
    tracemalloc.start()
    try:
        JOBS[job](sources / source, tmp_path / "out")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < FRAMES.nbytes / 3


@pytest.mark.parametrize("paired", [True, False])
@pytest.mark.parametrize("format", ["buffer", "xarm", "lerobot"])
def test_reading_in_pieces_changes_nothing(tmp_path, monkeypatch, format, paired):
    seen = {"front": FRAMES[:24, :, :9, :13], "wrist": FRAMES[:24, :, 20:25, :7] / 255, "state": np.arange(24.0)}
    now, later = ({key: values[rows] for key, values in seen.items()} for rows in (slice(-1), slice(1, None)))
    ends = {"dones": None, "terminated": np.arange(23) == 10}
    source = save(
        tmp_path / "data.pkl", flat(23, observations=now, next_observations=later if paired else None, **ends)
    )
    lr.convert(source, tmp_path / "whole", format=format, fps=10, video=False)
    with monkeypatch.context() as patch:
        shrink_limits(patch, 1400)
        lr.convert(source, tmp_path / "pieces", format=format, fps=10, video=False)
    whole, pieces = (lr.load_dataset(tmp_path / name)[:] for name in ("whole", "pieces"))
    assert_same(pieces, whole)
    assert np.array_equal(pieces["observation", "front"], seen["front"][: len(pieces)])
    assert len(pieces) >= 21


def test_a_fault_in_frames_that_are_read_late_names_its_file_and_step(tmp_path, monkeypatch):
    shrink_limits(monkeypatch, 1400)
    frames = FRAMES[:21, :, :9, :13] / 255
    frames[17, 0, 0, 0] = np.nan
    with pytest.raises(lr.LeRobotRLError, match="data.pkl: 'observations' is not finite at step 17"):
        lr.load_dataset(save(tmp_path / "data.pkl", flat(20, observations=frames, next_observations=None)))
