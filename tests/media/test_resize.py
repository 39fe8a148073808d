import dataclasses
import json
import queue
import time

import numpy as np
import pytest
from PIL import Image

import lerobot_rl as lr
from lerobot_rl.media.resize import CropResize, resize_frames
from lerobot_rl.robots.cameras import Camera

PICTURES = np.random.default_rng(0).integers(0, 256, (4, 45, 70, 3), np.uint8)
FRAMES = PICTURES.transpose(0, 3, 1, 2)
CASES = [((9, 16), None), ((12, 5), (3, 8, 30, 41)), ((45, 9), None), ((60, 80), (0, 1, 9, 9)), (None, (1, 2, 3, 4))]


@pytest.mark.parametrize(("size", "box"), CASES)
def test_a_frame_gives_the_same_bits_in_any_batch_and_layout(size, box):
    expected = resize_frames(FRAMES, size, box)
    planar = np.ascontiguousarray(FRAMES)
    read_only = np.frombuffer(planar.tobytes(), np.uint8).reshape(planar.shape)
    backwards = planar[:, ::-1].copy()[:, ::-1]
    for frames in (planar, read_only, backwards):
        assert np.array_equal(resize_frames(frames, size, box), expected)
        assert np.array_equal(resize_frames(frames[2], size, box), expected[2])
    assert np.array_equal(resize_frames(planar.reshape(2, 2, 3, 45, 70), size, box)[1], expected[2:])


@pytest.mark.parametrize(("size", "box"), CASES[:4])
def test_the_filter_is_pillows_antialiased_bilinear(size, box):
    top, left, height, width = box or (0, 0, 45, 70)
    picture = Image.fromarray(PICTURES[0, top : top + height, left : left + width])
    expected = np.asarray(picture.resize(size[::-1], Image.Resampling.BILINEAR)).transpose(2, 0, 1)
    assert np.abs(resize_frames(FRAMES[0], size, box).astype(int) - expected).max() <= 1


@pytest.mark.parametrize(("size", "box"), CASES)
def test_an_import_and_a_camera_give_the_same_bits(tmp_path, size, box):
    class Still:
        on_demand = False
        frames = queue.Queue()

        def grab(self):
            return self.frames.get().copy(), time.monotonic()

        def close(self):
            self.frames.put(None)

    np.savez(tmp_path / "episode.npz", pixels=PICTURES, actions=np.zeros((3, 2), np.float32))
    imported = lr.load_dataset(tmp_path / "episode.npz", resize=size, crop=box)[:]["observation", "image"]
    assert np.array_equal(imported, resize_frames(FRAMES[:3], size, box))
    Still.frames.put(Image.fromarray(PICTURES[0]))
    camera = Camera("front", Still(), size, box, max_age=60)
    seen = camera.read()
    camera.close()
    assert np.array_equal(seen.transpose(2, 0, 1), imported[0])


def test_a_crop_names_a_camera_as_we_or_its_file_do():
    front, wrist, top = (("observation", name) for name in ("front", "wrist", "top"))
    crop_resize = CropResize.of(8, {"observation": {"images": {"front": [0, 1, 2, 3]}}, wrist: np.array([1, 1, 1, 1])})
    assert crop_resize.boxes([front, wrist, top]) == {front: (0, 1, 2, 3), wrist: (1, 1, 1, 1), top: None}
    assert CropResize.of(**json.loads(json.dumps(dataclasses.asdict(crop_resize)))) == crop_resize
    with pytest.raises(lr.LeRobotRLError, match="'wirst', but no such camera. Did you mean 'wrist'"):
        CropResize.of(crop={"wirst": [0, 0, 1, 1]}).boxes([front, wrist])


@pytest.mark.parametrize(
    "options",
    [{"resize": bad} for bad in (0, [4], [4, 2.5], "96", True, 9000)]
    + [{"crop": bad} for bad in (4, [0, 0, 0, 4], [-1, 0, 4, 4], {"front": [1, 2]})],
)
def test_impossible_sizes_and_boxes_are_refused_by_name(options):
    with pytest.raises(lr.LeRobotRLError, match=next(iter(options))):
        CropResize.of(**options)
