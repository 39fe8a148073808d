import itertools
import shutil

import gymnasium
import mujoco
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from lerobot_rl.envs.sim.so101 import lift as so101_lift
from lerobot_rl.envs.sim.so101.expert import expert_action
from lerobot_rl.envs.sim.so101.lift import CUBE_SIZE, LIFT_HEIGHT, MAX_STEPS, SCENE, SO101Lift
from lerobot_rl.errors import ConfigError, SchemaError
from lerobot_rl.robots.kinematics import SO101_MODEL, Kinematics
from lerobot_rl.robots.so101 import STEP_SIZE, WORKSPACE


@pytest.fixture(scope="module")
def env():
    return SO101Lift()


def expert(step, state, cube):
    return expert_action(state, cube)


def play(env, policy, seed):
    """What `step` returned at each step of one episode."""
    observation, info = env.reset(seed=seed)
    steps = []
    while not steps or not any(steps[-1][2:4]):
        steps.append(env.step(policy(len(steps), observation["state"], info["cube_position"])))
        observation, *_, info = steps[-1]
    return steps


def succeeds(env, policy, seed):
    return play(env, policy, seed)[-1][4]["success"]


def hold(env, action, steps):
    """The state after repeating one action."""
    return [env.step(action) for _ in range(steps)][-1][0]["state"]


@pytest.mark.filterwarnings("ignore:.*infinity")
def test_it_passes_gymnasiums_checks():
    check_env(SO101Lift(), skip_render_check=True)


def test_the_simulated_tool_point_is_within_a_millimetre_of_the_reference(real_data):
    model = mujoco.MjModel.from_xml_path(str(SCENE))
    data = mujoco.MjData(model)
    for row in np.genfromtxt(real_data / "so101_tool_positions.csv", delimiter=",", names=True):
        for joint in row.dtype.names[:5]:
            data.joint(joint).qpos = row[joint]
        mujoco.mj_kinematics(model, data)
        assert np.linalg.norm(data.site("tool").xpos - [row["x"], row["y"], row["z"]]) < 1e-3


def test_the_observed_tool_point_follows_from_the_observed_joints(env):
    arm = Kinematics()
    for observation, *_ in play(env, expert, seed=0):
        np.testing.assert_allclose(arm.forward(observation["state"][:5]), observation["state"][6:], atol=1e-6)


def test_the_cube_starts_all_over_a_twelve_centimetre_patch(env):
    cubes = np.array([env.reset(seed=seed)[1]["cube_position"] for seed in range(200)])
    np.testing.assert_allclose(np.ptp(cubes, axis=0), [0.12, 0.12, 0], atol=0.005)


def test_a_seed_gives_the_same_episode_whatever_ran_before(env):
    play(env, expert, seed=1)
    for used, fresh in zip(play(env, expert, seed=2), play(SO101Lift(), expert, seed=2), strict=True):
        np.testing.assert_equal(used, fresh)


def test_only_the_step_that_lifts_the_cube_is_rewarded_and_terminates(env):
    *before, (observation, reward, terminated, truncated, info) = play(env, expert, seed=0)
    assert (reward, terminated, truncated, info["success"]) == (1.0, True, False, True)
    assert observation["environment_state"][2] >= CUBE_SIZE / 2 + LIFT_HEIGHT
    assert not any(step[1] or step[4]["success"] for step in before)
    assert env.reset()[1].keys() == info.keys() == {"success", "cube_position"}


def test_the_time_limit_truncates_and_an_idle_arm_does_not_drift(env):
    steps = play(env, lambda *_: np.zeros(4), seed=0)
    assert len(steps) == MAX_STEPS
    assert steps[-1][1:4] == (0.0, False, True)
    np.testing.assert_allclose(steps[-1][0]["state"][6:], steps[0][0]["state"][6:], atol=2e-3)


def test_a_cube_in_flight_is_not_a_success(env):
    env.reset(seed=0)
    env.data.joint("cube").qpos[:2] = 0.2, 0.15
    env.data.joint("cube").qvel[2] = 1.5
    _, reward, _, _, info = env.step(np.zeros(4))
    assert info["cube_position"][2] > CUBE_SIZE / 2 + LIFT_HEIGHT
    assert reward == 0


def test_the_cube_stays_up_only_while_it_is_pinched(env):
    play(env, expert, seed=0)
    hold(env, [0, 0, 0, 1], 20)
    assert env.step([0, 0, 0, 1])[4]["cube_position"][2] > LIFT_HEIGHT
    hold(env, [0, 0, 0, -1], 10)
    assert env.step([0, 0, 0, -1])[4]["cube_position"][2] == pytest.approx(CUBE_SIZE / 2, abs=1e-3)


@pytest.mark.parametrize("move", [*np.eye(3), *-np.eye(3)])
def test_one_step_makes_the_whole_move(env, move):
    start = env.reset(seed=0)[0]["state"][6:]
    np.testing.assert_allclose(hold(env, [*move, 0], 1)[6:] - start, STEP_SIZE * move, atol=1e-3)


@pytest.mark.parametrize("corner", list(itertools.product([0, 1], repeat=3)))
def test_the_tool_stops_in_each_corner_of_the_workspace_and_leaves_at_once(env, corner):
    env.reset(seed=0)
    env.data.joint("cube").qpos[1] = 0.25
    outward = 2.0 * np.array(corner) - 1
    tool = hold(env, [*outward, 1], 30)[6:]
    np.testing.assert_allclose(tool, WORKSPACE[corner, range(3)], atol=2e-3)
    assert ((tool - hold(env, [*-outward, 1], 1)[6:]) * outward > 0).all()


def test_an_action_out_of_range_is_clipped(env):
    env.reset(seed=0)
    clipped = env.step([5, -1e30, 0.5, 3])
    env.reset(seed=0)
    np.testing.assert_equal(clipped, env.step([1, -1, 0.5, 1]))


@pytest.mark.parametrize("action", [[0, np.nan, 0, 0], [0, 0, 0, np.inf], [0, 0, 0], [[0, 0, 0, 0]]])
def test_a_bad_action_is_refused_and_changes_nothing(env, action):
    env.reset(seed=0)
    expected = env.step(np.ones(4))
    env.reset(seed=0)
    with pytest.raises(SchemaError, match="4 finite numbers"):
        env.step(action)
    np.testing.assert_equal(env.step(np.ones(4)), expected)


@pytest.mark.parametrize("bad", [{"image_size": 0}, {"image_size": 6.5}, {"render_mode": "human"}, {"cameras": "no"}])
def test_a_bad_argument_is_refused_by_name(bad):
    with pytest.raises(ConfigError, match=next(iter(bad))):
        SO101Lift(**bad)


def test_stepping_before_a_reset_is_refused():
    with pytest.raises(gymnasium.error.ResetNeeded):
        SO101Lift().step(np.zeros(4))


def test_the_scene_loads_from_a_path_with_spaces_and_accents(tmp_path, monkeypatch):
    copies = {
        model: tmp_path / "mes données" / model.relative_to(SO101_MODEL.parents[1]) for model in (SCENE, SO101_MODEL)
    }
    for model, copy in copies.items():
        copy.parent.mkdir(parents=True)
        shutil.copy(model, copy)
    monkeypatch.setattr(so101_lift, "SCENE", copies[SCENE])
    assert succeeds(SO101Lift(), expert, seed=0)


def test_a_random_policy_fails(env):
    random = np.random.default_rng(0)
    assert not any(succeeds(env, lambda *_: random.uniform(-1, 1, 4), seed) for seed in range(15))


def test_the_expert_always_succeeds_quickly_with_valid_actions(env):
    def checked(step, state, cube):
        action = expert_action(state, cube)
        assert action in env.action_space
        assert step < 40
        return action

    assert all(succeeds(env, checked, seed) for seed in range(50))


@pytest.mark.parametrize("mistake", [(0.03, 0, 0), (-0.03, 0, 0), (0, 0.03, 0), (0, -0.03, 0), (0, 0, 0.03)])
def test_the_expert_recovers_from_a_missed_grasp(env, mistake):
    def misled(step, state, cube):
        return expert_action(state, cube + mistake if step < 25 else cube)

    assert all(succeeds(env, misled, seed) for seed in range(3))


def test_the_expert_takes_over_from_a_hand_closed_on_the_table(env):
    def strays(step, state, cube):
        return [0, -1, -1, 1] if step < 15 else expert_action(state, cube)

    assert all(succeeds(env, strays, seed) for seed in range(5))
