import numpy as np
import pytest
import safetensors.numpy

import lerobot_rl as lr
from lerobot_rl.media.encoded import Codec, EncodedFrames
from lerobot_rl.spec.episode import rows_differ

Y, X = np.mgrid[:20, :36]
PIXELS = np.stack([np.stack([4 * X + 9 * t, 6 * Y, 2 * (X + Y) + 20 * t]) for t in range(6)]).astype(np.uint8)


@pytest.fixture
def mixed():
    """Three JPEG frames, then three exact ones."""
    parts = EncodedFrames.of_pixels(PIXELS[:3]), EncodedFrames.of_pixels(PIXELS[3:], Codec.RAW)
    return EncodedFrames.concatenate(parts)


def test_jpeg_is_close_and_raw_is_exact(mixed):
    assert (mixed.shape, mixed.dtype) == (PIXELS.shape, PIXELS.dtype)
    assert 0 < np.abs(np.asarray(mixed[:3]).astype(int) - PIXELS[:3]).mean() < 3
    assert np.array_equal(mixed[3:], PIXELS[3:])


@pytest.mark.parametrize("rows", [slice(1, 5), slice(0), [5, 0, 0, 3, 5], np.arange(6) % 2 == 0, -1], ids=str)
def test_rows_are_chosen_as_from_an_array(mixed, rows):
    assert np.array_equal(mixed[rows], mixed.decode()[rows])


def test_a_pass_gives_every_row_in_order(mixed):
    frames = mixed[[0, 0, 4, 1]]
    assert np.array_equal(np.concatenate(list(frames.batches())), frames.decode())


def test_rows_differ_by_what_they_show(mixed):
    again = EncodedFrames.of_pixels(mixed.decode(), Codec.RAW)
    for other in (mixed, again, again.decode()):
        assert rows_differ(mixed[[0, 1, 4, 5]], other[[0, 2, 4, 3]]).tolist() == [False, True, False, True]


def test_arrays_cross_safetensors_with_each_used_chunk_once(mixed):
    frames = mixed[[4, 1, 1]]
    arrays = safetensors.numpy.load(safetensors.numpy.save(frames.to_arrays()))
    assert arrays["data"].tobytes() == mixed.chunks[4].data + mixed.chunks[1].data
    assert np.array_equal(EncodedFrames.from_arrays(arrays), frames)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("size", lambda size: size + 1),
        ("size", lambda size: size[:1]),
        ("rows", lambda rows: rows + np.array([1, 0])),
        ("rows", lambda rows: rows + np.array([0, 1])),
        ("rows", lambda rows: rows.astype(float)),
        ("chunks", lambda chunks: chunks + np.array([1, 0])),
        ("chunks", lambda chunks: chunks + np.array([7, 0])),
        ("data", lambda data: data[:-1]),
        ("data", np.zeros_like),
    ],
)
def test_arrays_that_do_not_hold_together_are_refused(mixed, name, change):
    arrays = mixed.to_arrays()
    with pytest.raises(lr.LeRobotRLError):
        EncodedFrames.from_arrays(arrays | {name: change(arrays[name])})
