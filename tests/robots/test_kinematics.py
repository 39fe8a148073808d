import numpy as np
import pytest

from lerobot_rl.errors import ConfigError
from lerobot_rl.robots.kinematics import Kinematics

FINGERS_DOWN = [np.sqrt(0.5), 0, np.sqrt(0.5), 0]
PLANAR_ARM = """
<mujoco><worldbody>
  <body><freejoint/><geom size="0.1"/></body>
  <body><joint name="first"/><geom size="0.1"/>
    <body pos="1 0 0"><joint name="second" type="{kind}"/><geom size="0.1"/><site name="{site}" pos="1 0 0"/></body>
  </body>
</worldbody></mujoco>
"""


@pytest.fixture(scope="module")
def arm():
    return Kinematics()


def test_the_chain_is_the_five_joints_that_move_the_tool(arm):
    assert arm.joint_names == ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll")
    np.testing.assert_allclose(arm.limits[:, 1], [1.92, 1.745, 1.69, 1.658, 2.744])
    np.testing.assert_allclose(arm.forward(np.zeros(5)), [0.3914, -0.001, 0.2463], atol=1e-4)


def test_the_tool_point_is_within_a_millimetre_of_the_reference(arm, real_data):
    rows = np.loadtxt(real_data / "so101_tool_positions.csv", delimiter=",", skiprows=1)
    assert max(np.linalg.norm(arm.forward(row[:5]) - row[5:]) for row in rows) < 1e-3


def test_inverse_reaches_any_reachable_point_from_a_nearby_pose(arm):
    random = np.random.default_rng(0)
    for joints in random.uniform(*arm.limits.T, size=(100, 5)):
        target = arm.forward(joints)
        solution = arm.inverse(target, start=joints + random.normal(0, 0.1, 5))
        assert np.linalg.norm(arm.forward(solution) - target) < 5e-4


def test_inverse_matches_an_orientation_that_the_arm_can_have(arm):
    joints = arm.inverse([0.2, 0, 0.03], start=np.zeros(5), orientation=FINGERS_DOWN)
    np.testing.assert_allclose(arm.forward(joints), [0.2, 0, 0.03], atol=1e-4)
    assert joints[1:4].sum() == pytest.approx(np.pi / 2, abs=1e-2)


def test_position_wins_over_an_orientation_that_the_arm_cannot_have(arm):
    joints = arm.inverse([0.3, 0, 0.15], start=np.zeros(5), orientation=FINGERS_DOWN)
    np.testing.assert_allclose(arm.forward(joints), [0.3, 0, 0.15], atol=5e-4)


def test_inverse_keeps_within_the_limits_however_wild_the_request(arm):
    random = np.random.default_rng(0)
    for _ in range(30):
        joints = arm.inverse(random.normal(0, 1, 3), start=random.normal(0, 5, 5), orientation=FINGERS_DOWN)
        assert ((arm.limits[:, 0] <= joints) & (joints <= arm.limits[:, 1])).all()


def test_the_arm_stretches_towards_a_point_out_of_reach(arm):
    assert arm.forward(arm.inverse([1, 0, 0.12], start=np.zeros(5)))[0] > 0.47


def test_inverse_leaves_its_arguments_alone(arm):
    start = np.zeros(5)
    arm.inverse([0.2, 0.1, 0.1], start)
    assert not start.any()


def test_misshapen_and_non_finite_arguments_are_refused_by_name(arm):
    with pytest.raises(ConfigError, match="'joints' must be 5"):
        arm.forward(np.zeros(6))
    with pytest.raises(ConfigError, match="'position' must be 3 finite"):
        arm.inverse([0.2, np.nan, 0], np.zeros(5))


def test_another_arm_works_from_its_own_model(tmp_path):
    (tmp_path / "arm.xml").write_text(PLANAR_ARM.format(kind="hinge", site="tool"))
    arm = Kinematics(tmp_path / "arm.xml")
    assert arm.joint_names == ("first", "second")
    np.testing.assert_allclose(arm.inverse([1, 1, 0], start=[0.3, 1.0]), [0, np.pi / 2], atol=1e-3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("not a model", "not a model that MuJoCo can load"),
        (PLANAR_ARM.format(kind="hinge", site="tip"), "no site named 'tool'"),
        (PLANAR_ARM.format(kind="ball", site="tool"), "hinge or slide"),
    ],
    ids=["garbage", "no tool", "ball joint"],
)
def test_an_unusable_model_is_refused_with_the_cause(tmp_path, text, cause):
    (tmp_path / "arm.xml").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        Kinematics(tmp_path / "arm.xml")
