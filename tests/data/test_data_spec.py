"""Names, units and rates: read from a file, kept in a buffer, compared, and resampled."""

import gc
import json
import shutil

import numpy as np
import pytest
import torch
from torchrl.envs import ObservationNorm

import lerobot_rl as lr
from lerobot_rl.replay.data_specs import recorded_data_spec
from lerobot_rl.robots.units import units_shown
from lerobot_rl.spec.data_spec import DataSpec
from lerobot_rl.testing import lerobot_arm as arm
from tests import layouts
from tests.paths import FIXTURES

UNTOLD = "degrees or percent"
CAMERA = "observation.images.front"


@pytest.fixture
def dataset(tmp_path):
    def make(name="data", units="degrees", episodes=None, **options):
        return arm.write(tmp_path / name, episodes or arm.demonstrations(units), **options)

    return make


def smoothed():
    return [(0.9 * states + 0.01, actions) for states, actions in arm.demonstrations("degrees")]


@pytest.mark.parametrize("units", ["degrees", "percent"])
def test_ticks_show_their_units_under_any_calibration(units):
    random = np.random.default_rng(0)
    for _ in range(20):
        ranges = np.c_[random.integers(0, 1200, 6), random.integers(2900, 4096, 6)]
        ticks = np.rint(ranges.mean(1) + np.cumsum(random.normal(0, 9, (60, 6)), 0))
        assert units_shown(arm.in_units(ticks, units, ranges)[:, :5]) == units


def test_values_that_do_not_show_their_units_are_never_guessed_at():
    random = np.random.default_rng(0)
    walk = np.cumsum(random.normal(0, 1, (200, 5)), 0)
    legacy = np.rint(walk * 30) * 360 / 4096
    unclear = [walk, walk.round(), walk.round(1), walk.round(2), 7 + 1e-5 * walk, walk[:0], legacy / 2, 2048 + walk]
    assert {units_shown(values.astype("f4")) for values in unclear} == {UNTOLD}
    assert units_shown(walk + 120) == "degrees"


@pytest.mark.parametrize(
    "names", [arm.JOINTS, [arm.JOINTS], {"motors": arm.JOINTS}, dict(map(reversed, enumerate(arm.JOINTS)))]
)
def test_a_lerobot_dataset_brings_its_meaning(dataset, names):
    metadata = lr.load_dataset(dataset(units="percent", names=names, robot="koch_follower")).metadata
    assert (metadata["fps"], metadata["robot"]) == (30, "koch_follower")
    assert metadata["names"] == {"observation.state": arm.JOINTS, "action": arm.JOINTS}
    assert metadata["units"]["action"] == ["percent"] * 5 + ["percent open"]
    assert metadata["env"].items() >= {"id": "robot", "arm": "koch", "units": "percent", "max_steps": 30}.items()


def test_home_is_the_most_typical_start_of_the_steps_that_are_kept(dataset):
    ((states, _),) = arm.demonstrations("degrees", 1)
    demos = lr.load_dataset(dataset(episodes=[(states[start:], states[start:]) for start in (0, 9, 1)]))
    assert lr.make_agent("bc", None, demos).spaces.data_spec.env["home"] == states[1].tolist()
    demos.edit(0, keep=range(5, 19))
    assert lr.make_agent("bc", None, demos).spaces.data_spec.env["home"] == states[5].tolist()


def test_home_is_the_goal_that_held_a_drooping_arm_at_its_start(dataset):
    ((states, _),) = arm.demonstrations("degrees", 1)
    demos = lr.load_dataset(dataset(episodes=[(states, states + np.float32([0, -2, -4, 0, 30, 0]))]))
    home = lr.make_agent("bc", None, demos).spaces.data_spec.env["home"]
    assert home - states[0] == pytest.approx([0, -2, -4, 0, 5, 0], abs=1e-4)


def test_units_are_taken_on_trust_only_where_the_data_does_not_show_them(dataset):
    unclear = dataset("unclear", episodes=smoothed())
    assert lr.load_dataset(unclear).metadata["units"]["action"][0] == UNTOLD
    assert lr.load_dataset(unclear, units="Degrees").metadata["units"]["action"][0] == "degrees"
    with pytest.raises(lr.LeRobotRLError, match="its units are degrees and percent open, not percent"):
        lr.load_dataset(dataset(), units="percent")
    with pytest.raises(lr.LeRobotRLError, match="units must be 'degrees' or 'percent'"):
        lr.load_dataset(unclear, units="radians")


CONFLICTS = {
    "the rate is (30|10) fps.*(10|30) fps": {"fps": 10},
    "the units of 'action' are (degrees|percent)": {"units": "percent"},
    "the robot is (so101|koch)_follower": {"robot": "koch_follower"},
    "the names in 'action' are": {"names": [f"main_{name}" for name in arm.JOINTS]},
}


@pytest.mark.parametrize("message", CONFLICTS)
def test_a_conflict_is_named_in_a_merge_a_mix_and_a_resume(dataset, tmp_path, message):
    first, other = dataset(), dataset("other", **CONFLICTS[message])
    loaded = [lr.load_dataset(path) for path in (first, other)]
    for sources in ([first, other], [each.root for each in loaded]):
        with pytest.raises(lr.LeRobotRLError, match=message):
            lr.convert(sources, tmp_path / "merged")
        assert not (tmp_path / "merged").exists()
    with pytest.raises(lr.LeRobotRLError, match=f"cannot be mixed: {message}"):
        lr.Mix(loaded)
    run = lr.train("bc", None, first, output_dir=tmp_path / "run", offline_steps=1, batch_size=4).folder
    saved = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    with pytest.raises(lr.LeRobotRLError, match=f"{message}.*dataset or its arm has changed"):
        lr.train(dataset=other, output_dir=run, resume=True, offline_steps=2)
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == saved


def test_joints_in_another_order_are_merged_by_name_and_never_mixed(dataset, tmp_path):
    order = [5, 0, 2, 1, 4, 3]
    shuffled = [(states[:, order], actions[:, order]) for states, actions in arm.demonstrations("degrees")]
    other = dataset("other", episodes=shuffled, names=[arm.JOINTS[joint].upper() for joint in order])
    loaded = [lr.load_dataset(path) for path in (dataset(), other)]
    with pytest.raises(lr.LeRobotRLError, match=r"the order of 'action' is \[shoulder_pan.*\[gripper"):
        lr.Mix(loaded)
    lr.convert([each.root for each in loaded], tmp_path / "merged")
    merged = lr.ExperienceReplay(tmp_path / "merged")
    for key in ("action", ("observation", "state"), ("next", "observation", "state")):
        assert torch.equal(merged[:][key], torch.cat([loaded[0][:][key]] * 2))
    assert merged.metadata["units"] == loaded[0].metadata["units"]


def test_a_merge_claims_only_what_holds_for_all_its_sources(dataset, tmp_path):
    lr.convert([dataset(), dataset("unclear", episodes=smoothed())], tmp_path / "merged")
    metadata = lr.ExperienceReplay(tmp_path / "merged").metadata
    assert metadata["units"]["action"][0] == UNTOLD
    assert "units" not in metadata["env"]


def test_crops_are_compared_in_the_cameras_own_pixels(dataset):
    path, box = dataset(camera=CAMERA), [0, 16, 32, 32]
    whole, cut = lr.load_dataset(path), lr.load_dataset(path, crop=box, resize=16)
    assert cut.metadata["cameras"] == {"front": {"size": [16, 16], "captured": [32, 48], "crop": box}}
    assert len(lr.Mix([cut, whole.view(crop=box, resize=16)]).sample(4)) == 4
    twice = lr.load_dataset(lr.load_dataset(path, resize=[16, 24]).root, crop=[0, 8, 16, 16])
    assert twice.metadata["cameras"]["front"]["crop"] == box
    for other in (whole.view(resize=16), lr.load_dataset(path, crop=[0, 0, 32, 32], resize=16)):
        with pytest.raises(lr.LeRobotRLError, match=r"the crop of 'front' is \[0, 16, 32, 32\] of 32×48 in member 0"):
            lr.Mix([cut, other])


def test_a_transform_hides_the_meaning_of_what_it_writes(dataset):
    keys = ["action", ("observation", "state"), ("next", "observation", "state")]
    scaled = lr.load_dataset(dataset(), transform=ObservationNorm(0, 0.9, in_keys=keys))
    assert len(lr.Mix([scaled, lr.load_dataset(dataset("other", "percent"))]).sample(4)) == 4


def test_data_far_outside_the_bounds_is_refused_and_an_overshoot_is_not(tmp_path):
    env, random = lr.make_env("Pendulum-v1"), np.random.default_rng(0)

    def data(name, actions):
        table = layouts.unpaired(200, observations=random.normal(size=(200, 3)), actions=actions)
        return lr.load_dataset(layouts.save(tmp_path / name, table))

    assert lr.make_agent("bc", env, data("near.pkl", random.normal(0, 4, (200, 1))))
    far = data("far.pkl", random.normal(40, 4, (200, 1)))
    with pytest.raises(lr.LeRobotRLError, match=r"actions of the dataset are typically 39.6.*bounds of -2 to 2"):
        lr.make_agent("bc", env, far)
    for name in ("bc", "sac"):
        with pytest.raises(lr.LeRobotRLError, match="actions of the policy are typically"):
            lr.rollout(env, lr.make_agent(name, None, far).policy)


@pytest.mark.parametrize(
    "entry", [{"names": ["a"]}, {"units": {"action": "degrees"}}, {"fps": "30"}, {"cameras": {"a": 1}}]
)
def test_a_mistyped_entry_of_the_metadata_is_named(dataset, tmp_path, entry):
    lr.convert(dataset(), tmp_path / "copy")
    (tmp_path / "copy/metadata.json").write_text(json.dumps(entry))
    with pytest.raises(lr.LeRobotRLError, match=f"metadata.json: '{next(iter(entry))}' cannot be"):
        lr.make_agent("bc", None, lr.load_dataset(tmp_path / "copy"))


@pytest.mark.parametrize("fps", [10, 15, 12, 1])
@pytest.mark.parametrize("terminal", [False, True])
def test_resampling_agrees_with_a_naive_model(tmp_path, fps, terminal):
    random, length = np.random.default_rng(fps), 23
    table = layouts.flat(length, actions=random.normal(size=(length, 2)).astype("f4"), dones=None)
    table |= {"rewards": random.normal(size=length), "interventions": random.random(length) < 0.2}
    table |= {
        "success": layouts.rows(4, length=length),
        "terminated" if terminal else "truncated": np.arange(length) == 22,
    }
    lr.convert(layouts.save(tmp_path / "data.pkl", table), tmp_path / "fast", fps=30)
    lr.convert(tmp_path / "fast", tmp_path / "slow", fps=fps, relative=[1])
    slow = lr.ExperienceReplay(tmp_path / "slow")
    starts = [step for n in range(length) if (step := int(n * 30 / fps + 0.5)) < length]
    assert (len(slow), slow.metadata["fps"]) == (len(starts), fps)
    for step, start, stop in zip(slow[:], starts, [*starts[1:], length], strict=True):
        assert (step["observation", "state"][0], step["next", "observation", "state"][0]) == (start, stop)
        actions = table["actions"][start:stop]
        assert step["action"].tolist() == pytest.approx([actions[-1, 0], actions[:, 1].sum()], abs=1e-5)
        assert step["next", "reward"].item() == pytest.approx(table["rewards"][start:stop].sum(), abs=1e-5)
        assert step["intervention"].item() == table["interventions"][start:stop].any()
        assert step["next", "success"].item() == (start <= 4 < stop)
        ends = [step["next", flag].item() for flag in ("done", "terminated", "truncated")]
        assert ends == [stop == length, stop == length and terminal, stop == length and not terminal]


@pytest.mark.parametrize("resize", [None, [16, 24]])
def test_resampled_video_keeps_each_frame_with_its_step(dataset, resize):
    path = dataset(camera=CAMERA)
    fast, slow = (lr.load_dataset(path, fps=fps, resize=resize).episodes()[1] for fps in (None, 10))
    for key in ("front", "state"):
        assert torch.equal(slow["observation", key], fast["observation", key][::3])
        assert torch.equal(
            slow["next", "observation", key], fast["next", "observation", key][[2, 5, 8, 11, 14, 17, 18]]
        )
    assert slow["task"] == arm.TASKS[1]


def test_resampling_never_skips_an_action_that_may_be_relative(dataset):
    ((states, _),) = arm.demonstrations("degrees", 1)
    moves = [(states, np.full_like(states, 0.25))]
    unnamed = dataset("unnamed", episodes=moves, names=[f"motor_{n}" for n in range(6)])
    with pytest.raises(lr.LeRobotRLError, match=r"dimensions \[0, 1, 2, 3, 4, 5\] are targets.*relative="):
        lr.load_dataset(unnamed, fps=10)
    named = dataset("named", episodes=moves, names=["delta_x", "delta_y", "x.vel", "y.vel", "a.pos", "b.pos"])
    assert lr.load_dataset(named, fps=10)[0]["action"].tolist() == [0.75, 0.75, 0.25, 0.25, 0.25, 0.25]
    targets = dataset("targets", episodes=[(states, states + 1)], names=None)
    assert lr.load_dataset(targets, fps=10)[0]["action"].tolist() == (states[2] + 1).tolist()
    with pytest.raises(lr.LeRobotRLError, match="has 30 fps, not 60, and steps are never invented"):
        lr.load_dataset(targets, fps=60)


def test_moves_of_the_end_effector_are_added_up_while_the_arm_could_make_them(tmp_path):
    env = lr.make_env("so101_lift")
    for name, move in (("gentle", 0.25), ("brisk", 0.75)):
        with lr.ExperienceReplay(tmp_path / name, 100) as replay:
            action = torch.tensor([move, 0, 0, move])
            list(lr.rollout(env, lambda step, action=action: step.set("action", action), max_steps=4, replay=replay))
    assert lr.load_dataset(tmp_path / "gentle", fps=5)[:]["action"].tolist() == [[0.5, 0, 0, 0.25]] * 2
    with pytest.raises(lr.LeRobotRLError, match="add up to 1.50"):
        lr.load_dataset(tmp_path / "brisk", fps=5)


def test_real_data_resamples_with_no_option(real_data):
    slow = lr.load_dataset(real_data / "lerobot_v21_partial", partial=True, fps=10)
    assert [len(episode["action"]) for episode in slow.view(resize=8).episodes()] == [74, 92]
    assert slow.metadata["names"]["action"][0] == "kLeftShoulderPitch"


def test_inspect_shows_tasks_names_and_units_and_judges_by_them(dataset, cli, tmp_path):
    text = cli("inspect", dataset(), "html=page.html")
    assert all(task in text for task in arm.TASKS)
    assert "so101_follower, with control=joints" in text and "out of bounds" not in text
    assert any(line.split()[:2] == ["wrist_roll.pos", "degrees"] for line in text.splitlines())
    assert "</script><b>" not in (tmp_path / "page.html").read_text()
    wrong = [(states, 3 * actions) for states, actions in arm.demonstrations("percent")]
    assert "out of bounds (for percent and percent open)" in cli("inspect", dataset("wrong", episodes=wrong))


def test_an_episode_brings_its_envs_meaning_to_a_buffer(tmp_path):
    (episode,) = lr.rollout(lr.make_env("so101_lift"), max_steps=2)
    replay = lr.ExperienceReplay(tmp_path / "replay", 100)
    replay.extend(episode)
    assert (replay.metadata["fps"], replay.metadata["units"]["observation.state"][-1]) == (10, "metres")
    (replay.root / "metadata.json").write_text(json.dumps(replay.metadata | {"fps": 30}))
    with pytest.raises(lr.LeRobotRLError, match="the rate is 10 fps in the episode but 30 fps in"):
        replay.extend(episode)
    assert len(replay) == 2


def test_the_rate_at_which_an_env_is_shown_conflicts_with_no_data(tmp_path):
    table = layouts.flat(observations=np.zeros((6, 3)), next_observations=None, actions=np.zeros((6, 1)))
    demos = lr.load_dataset(layouts.save(tmp_path / "data.pkl", table), fps=20)  # Pendulum is shown at 30
    options = {"output_dir": tmp_path / "run", "batch_size": 4, "eval": {"episodes": 1, "videos": 0, "max_steps": 2}}
    env = {"id": "Pendulum-v1", "max_episode_steps": 5}
    lr.train("sac", env, demos, online_steps=5, offline_steps=0, **options)
    assert len(lr.Mix([demos, lr.ExperienceReplay(tmp_path / "run/replay")]).sample(4)) == 4


def test_version_1_of_an_exports_notes_is_read(dataset):
    path = dataset(episodes=smoothed())
    shutil.copy(FIXTURES / "export_notes_v1.json", path / "meta/lerobot_rl.json")
    metadata = lr.load_dataset(path, units="percent").metadata
    assert (metadata["units"]["action"][0], metadata["env"]["max_speed"]) == ("percent", 1.5)


@pytest.mark.parametrize(
    ("derive", "has_data_spec"),
    [
        (lambda episode: episode[3:], True),
        (lambda episode: episode.exclude("intervention"), True),
        (lambda episode: episode.copy().set("action", episode["action"] * 2), False),
        (lambda episode: episode[::1000], True),
        (lambda episode: episode.clone(), True),
        (lambda episode: torch.cat([episode[:3], episode[3:].clone()]), True),
    ],
)
def test_an_episode_carries_its_data_spec_but_with_other_values_only_its_rate(tmp_path, derive, has_data_spec):
    steps = derive(next(lr.rollout(lr.make_env("so101_lift"), lr.make_expert(), seed=0)))
    gc.collect()  # the episode itself is gone
    replay = lr.ExperienceReplay(tmp_path, 1000)
    replay.extend(steps)
    assert "fps" in replay.metadata
    assert ("units" in replay.metadata) == has_data_spec


def test_files_that_were_edited_by_hand_keep_their_meaning(tmp_path):
    source = arm.write(tmp_path / "source", arm.demonstrations("degrees"))
    clean = recorded_data_spec(lr.load_dataset(source))
    info = source / "meta/info.json"
    info.write_text(info.read_text().replace('"shape": [6]', '"shape": ["6"]'))
    assert recorded_data_spec(lr.load_dataset(source)) == clean and clean.units["action"][0] == "degrees"
    typed = {"units": {"action": [" Degrees ", "DEGREES.", "mN"]}}
    assert DataSpec.from_json(typed).units == {"action": ["degrees", "degrees", "mN"]}
