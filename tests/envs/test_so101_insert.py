import mujoco
import numpy as np
import pytest

import lerobot_rl as lr
from lerobot_rl.collect.demonstrations import ScriptedOperator
from lerobot_rl.envs.sim.so101.insert import SO101Insert
from lerobot_rl.envs.sim.so101.insert_expert import expert_action
from lerobot_rl.envs.sim.so101.peg import HOLE_PATCH


def play(env, seed, steps=100, aside=(0, 0, 0)):
    """The expert's episode, with the hole believed to be so far `aside`. Returns its states and its last info."""
    observation, info = env.reset(seed=seed)
    states = []
    while len(states) < steps and not info["success"]:
        action = expert_action(observation["state"], info["hole_position"] + aside, info["peg_position"])
        observation, reward, terminated, _, info = env.step(action)
        assert reward == terminated == info["success"]
        states.append(observation["state"])
    return np.array(states), info


def test_the_expert_inserts_the_peg_from_varied_starts():
    env = lr.make_env("so101_insert")
    episodes = list(lr.rollout(env, lr.make_expert("so101_insert"), 10, seed=0))
    assert all(episode["next", "success"][-1] and episode["next", "terminated"][-1] for episode in episodes)
    holes = np.array([episode["observation", "environment_state"][0, :2].numpy() for episode in episodes])
    assert (np.ptp(holes, axis=0) > np.ptp(HOLE_PATCH, axis=0) / 2).all()


@pytest.mark.parametrize(("aside", "fits"), [(0.0015, True), (0.003, False)])
def test_the_clearance_is_two_millimetres(aside, fits):
    env = SO101Insert()
    env.reset(seed=0)
    block, (along, across, _) = env.data.joint("block").qpos, env.data.body("hand").xmat.reshape(3, 3).T
    block[:3] = env.data.site("peg_tip").xpos + 0.015 * along + aside * across  # around the peg, and in line with it
    mujoco.mju_quatZ2Vec(block[3:], -along.copy())
    mujoco.mj_forward(env.model, env.data)
    peg, of_block = env.model.geom("peg").id, env.model.geom_bodyid == env.model.body("block").id
    assert any(peg in pair and of_block[pair].any() for pair in env.data.contact.geom) != fits


def test_a_peg_that_is_pushed_down_beside_the_hole_stays_out_and_the_block_stays_put():
    env = SO101Insert()
    hole = env.reset(seed=1)[1]["hole_position"]
    _, info = play(env, seed=1, steps=40, aside=(0, 0.007, 0))
    assert not info["success"] and abs(info["peg_position"][2] - hole[2]) < 0.002
    np.testing.assert_allclose(info["hole_position"], hole, atol=5e-4)


def test_the_arm_sags_but_does_not_sink():
    env = SO101Insert()
    start = env.reset(seed=0)[0]["state"][-3:]
    for _ in range(20):
        end = env.step(np.array([0, 0, 0, 1], np.float32))[0]["state"][-3:]
    assert env._kinematics.forward(env._goal[:5])[2] - end[2] > 0.005
    np.testing.assert_allclose(end, start, atol=0.002)


def test_a_seed_gives_the_same_episode_whatever_ran_before():
    env = SO101Insert()
    first, _ = play(env, seed=3)
    play(env, seed=4)
    np.testing.assert_array_equal(play(env, seed=3)[0], first)


def test_light_colours_and_camera_poses_follow_the_seed():
    env, looks = SO101Insert(cameras=True, image_size=16), []
    for seed in (0, 1, 0):
        frame, model = env.reset(seed=seed)[0]["front"], env.model
        parts = frame, model.light_diffuse, model.light_dir, model.mat_rgba, model.cam_pos, model.cam_quat
        looks.append([part.copy() for part in parts])
    env.close()
    for first, other, again in zip(*looks, strict=True):
        assert (first == again).all() and (first != other).any()


def test_the_scripted_operator_rescues_an_idle_policy_and_leaves_the_expert_alone():
    env = lr.make_env("so101_insert", teleop="scripted")
    (idle,) = lr.rollout(env, lambda step: step.set("action", env.action_spec.zero()), seed=0)
    (expert,) = lr.rollout(env, lr.make_expert("so101_insert"), seed=0)
    assert idle["next", "success"][-1] and idle["intervention"].any()
    assert expert["next", "success"][-1] and not expert["intervention"].any()


def test_a_demonstrator_who_misjudges_the_hole_fails():
    env = lr.make_env("so101_insert")
    (episode,) = lr.rollout(env, ScriptedOperator("so101_insert", env, misjudge=0.05), seed=0, max_steps=30)
    assert not episode["next", "success"].any()
