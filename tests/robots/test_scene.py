"""Telling a moved or swapped camera from a scene in which things lie elsewhere. The pictures are drawn here."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from lerobot_rl.robots.scene import Scene


def room(seed):
    random = np.random.default_rng(seed)
    picture = Image.new("RGB", (200, 160), tuple(random.integers(60, 200, 3).tolist()))
    for _ in range(14):
        corners = random.integers(0, 200, 6).tolist()
        ImageDraw.Draw(picture).polygon(corners, tuple(random.integers(30, 220, 3).tolist()))
    return picture


def photo(picture, seed, *, right=0, turn=0, gain=1.0):
    """The middle of a room, with a bright block somewhere in it."""
    random = np.random.default_rng(seed)
    picture = picture.copy()
    left, top = random.integers(40, 110, 2).tolist()
    ImageDraw.Draw(picture).rectangle([left, top, left + 22, top + 22], "red")
    seen = picture.rotate(-turn, Image.Resampling.BILINEAR).crop([36 - right, 32, 164 - right, 128])
    return (gain * np.array(seen) + random.normal(0, 4, (96, 128, 3))).clip(0, 255).astype(np.uint8).transpose(2, 0, 1)


ROOMS = {"front": room(0), "side": room(1)}


@pytest.fixture(scope="module")
def scene():
    return Scene({name: np.stack([photo(each, seed) for seed in range(8)]) for name, each in ROOMS.items()})


@pytest.mark.parametrize("change", [{}, {"gain": 0.4}, {"gain": 1.3}, {"right": 2}, {"turn": 1}])
def test_other_places_other_light_and_a_slip_pass(scene, change):
    for seed in range(20, 23):
        assert not scene.mismatches({name: photo(each, seed, **change) for name, each in ROOMS.items()})


@pytest.mark.parametrize(
    ("change", "words"),
    [({"right": 12}, "9% to the right"), ({"right": -8}, "6% to the left"), ({"turn": -6}, "6° anticlockwise")],
)
def test_a_moved_camera_is_named_with_its_motion(scene, change, words):
    (found,) = scene.mismatches({"front": photo(ROOMS["front"], 20), "side": photo(ROOMS["side"], 20, **change)})
    assert (found.camera, found.kind) == ("side", "moved") and words in found.text


def test_a_swap_is_told_from_another_room(scene):
    front, side = (photo(each, 20) for each in ROOMS.values())
    assert [each.kind for each in scene.mismatches({"front": side, "side": front})] == ["swapped"] * 2
    assert [each.kind for each in scene.mismatches({"front": front[:, ::-1, ::-1], "side": side})] == ["different"]
    assert not scene.mismatches({"front": side, "side": side}, ignored={"front"})


def test_a_camera_may_be_as_far_off_as_it_was_between_demonstrations():
    scene = Scene({"front": np.stack([photo(ROOMS["front"], seed, right=seed % 5 * 3 - 6) for seed in range(15)])})
    assert not scene.mismatches({"front": photo(ROOMS["front"], 20, right=7)})
    assert scene.mismatches({"front": photo(ROOMS["front"], 20, right=24)})


def test_pictures_without_a_pattern_show_only_a_swap():
    red, blue = (np.full((4, 3, 8, 8), 40, np.uint8) for _ in range(2))
    red[:, 0] = blue[:, 2] = 220
    noise = np.random.default_rng(0).integers(0, 256, (9, 3, 32, 32), np.uint8)
    scene = Scene({"red": red, "blue": blue, "noise": noise[:8]})
    assert scene.without_pattern == ["red", "blue", "noise"]
    assert not scene.mismatches({"red": red[0] // 2 + 20, "blue": blue[0], "noise": noise[8]})
    assert len(scene.mismatches({"red": blue[0], "blue": red[0], "noise": noise[8]})) == 2
