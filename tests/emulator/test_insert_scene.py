import pytest

import lerobot_rl as lr
from lerobot_rl.collect.demonstrations import ScriptedOperator
from lerobot_rl.emulator.server import Emulator
from lerobot_rl.errors import ConfigError


@pytest.mark.parametrize("teleop", [None, {"name": "scripted", "drive": True}], ids=["expert", "operator"])
def test_the_peg_is_inserted_through_the_emulators_servos(robot, teleop):
    cameras = {"front": "emulator", "wrist": "emulator"}
    options = {"fps": 10, "max_speed": 1.5, "reset_speed": 3, "hold": True, "image_size": 32}
    _, env = robot(scene="insert", cameras=cameras, teleop=teleop, **options)
    (episode,) = lr.rollout(env, None if teleop else ScriptedOperator("robot", env), seed=0)
    assert episode["next", "success"][-1] and episode["next", "reward"].sum() == 1
    simulator = lr.make_env("so101_insert", cameras=True, image_size=32)
    lr.make_agent("bc", env).spaces.check_fits(lr.make_agent("bc", simulator).spaces, ("arm", "simulator"), "")


def test_an_unknown_scene_is_refused():
    with pytest.raises(ConfigError, match="lift, insert"):
        Emulator(scene="peg")
