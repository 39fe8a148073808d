"""ROS 1 and 2 bags and MCAP files, written by `rosbags`, with topics at their own rates."""

import contextlib
import io
import shlex
import sqlite3
import struct
import sys
import tracemalloc

import numpy as np
import PIL.Image
import pytest

import lerobot_rl as lr
from lerobot_rl.data.episodes import read_episodes
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.testing.bags import CONTAINERS, BagWriter

JOINTS = ["shoulder", "elbow", "wrist"]
KEYS = {"/joint_states": "state", "/arm/command": "action", "/front/image_raw": "front"}
VECTORS = {"/joint_states": "state", "/arm/command": "action"}
RANDOM = np.random.default_rng(0)
TIMES = {  # in seconds
    "/joint_states": np.arange(0, 2, 0.02) + RANDOM.uniform(0, 0.01, 100),
    "/arm/command": np.arange(0.25, 2, 0.05),  # so that every other one falls exactly on a step
    "/front/image_raw": np.arange(0.11, 2, 1 / 7),
}


def encoded(pixels, form):
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), form)
    return file.getvalue()


def write_robot(path, container="mcap", times=TIMES):
    """Each message holds its own number. The joints come in another order each time."""
    ros = BagWriter(container)
    make = {
        "/joint_states": lambda n: ros.joints(np.roll(JOINTS, n), np.roll([n, 1000 + n, 2000 + n], n), [-n] * 3),
        "/arm/command": lambda n: ros.array([n, -n]),
        "/front/image_raw": lambda n: ros.image(np.full((4, 6, 3), (n, 100, 200), np.uint8), "bgr8"),
    }
    messages = [(time, topic, make[topic](n)) for topic in times for n, time in enumerate(times[topic])]
    messages.append((0.5, "/chatter", ros.message("std_msgs/String", "hello")))
    return ros.write(path, sorted(messages, key=lambda message: message[0]))


def latest(times, steps):
    return [max(n for n, time in enumerate(times) if round(time * 1e9) <= round(step * 1e9)) for step in steps]


@pytest.fixture
def load_topic(tmp_path):
    """From the messages of one topic, a tenth of a second apart, beside an action."""

    def load(ros, messages, key="/topic", target="state", **options):
        timed = [[(n / 10, "/topic", message), (n / 10, "/u", ros.array([n, n]))] for n, message in enumerate(messages)]
        bag = ros.write(tmp_path / f"bag{len(list(tmp_path.iterdir()))}", [each for pair in timed for each in pair])
        return lr.load_dataset(bag, keys={key: target, "/u": "action"}, fps=10, **options)

    return load


@pytest.mark.parametrize("container", CONTAINERS)
def test_each_step_takes_the_latest_message_at_or_before_its_time(tmp_path, container):
    data = lr.load_dataset(write_robot(tmp_path / "run", container), keys=KEYS, fps=10)
    steps = 0.25 + np.arange(18) / 10
    joints = np.array(latest(TIMES["/joint_states"], steps))[:, None] + [0, 1000, 2000]
    assert np.array_equal(data["observation", "state"], joints[:-1])
    assert np.array_equal(data["next", "observation", "state"], joints[1:])
    assert data["action"][:, 0].tolist() == list(range(0, 34, 2))
    assert data["observation", "front"][:, :, 0, 0].tolist() == [
        [200, 100, n] for n in latest(TIMES["/front/image_raw"], steps[:-1])
    ]
    assert (data.num_episodes, data.metadata["fps"]) == (1, 10)
    assert data.metadata["names"]["observation.state"] == JOINTS


def test_a_rate_that_is_no_whole_number_of_nanoseconds_skips_no_message(tmp_path):
    times = dict.fromkeys(VECTORS, np.arange(90) / 30)
    data = lr.load_dataset(write_robot(tmp_path / "run", times=times), keys=VECTORS, fps=30)
    assert data["action"][:, 0].tolist() == list(range(89))


def test_files_and_folders_of_bags_load_whatever_their_names(tmp_path):
    for name, container in (
        ("new/pick", "mcap"),
        ("new/place", "sqlite3"),
        ("old/pick", "ros1"),
        ("old/place", "ros1"),
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_robot(tmp_path / name, container)
    for name, episodes in (("new", 2), ("old", 2), ("new/pick/pick.mcap", 1), ("new/place/place.db3", 1)):
        assert len(lr.load_dataset(tmp_path / name, keys=KEYS, fps=10)) == 17 * episodes
    (tmp_path / "new/pick/metadata.yaml").unlink()  # as when the recorder was killed
    (tmp_path / "old/pick.bag").rename(tmp_path / "download")
    assert len(lr.load_dataset([tmp_path / "new/pick", tmp_path / "download"], keys=KEYS, fps=10)) == 34


@pytest.mark.parametrize("topics", [list(TIMES), ["/joint_states"]])
def test_with_no_options_the_topics_are_listed_with_a_command_that_runs(cli, tmp_path, topics):
    bag = write_robot(tmp_path / "my run", times={topic: TIMES[topic] for topic in topics})
    listing = cli("inspect", str(bag), status=1)
    assert "/joint_states" in listing and "sensor_msgs/msg/JointState" in listing and "/chatter" in listing
    command = next(line for line in listing.splitlines() if "lerobot-rl inspect" in line)
    assert all(topic in command for topic in topics)
    assert "shoulder" in cli(*shlex.split(command)[1:])


def test_gaps_are_reported_and_a_slow_topic_is_none(tmp_path):
    times = TIMES | {"/joint_states": np.r_[np.arange(0, 0.6, 0.02), np.arange(1.4, 2, 0.02)]}
    report = lr.load_dataset(write_robot(tmp_path / "run", times=times), keys=KEYS, fps=10).metadata["import"]
    gaps = [line for line in report if "gap" in line]
    assert gaps == [
        "steps in gaps of /joint_states (up to 0.77 s long, from 0.33 s in run), which hold its last message: 6"
    ]
    assert any("repeat the last message of /front/image_raw" in line for line in report)
    assert "keys left out: /chatter" in report


def test_joints_that_two_nodes_publish_on_one_topic_each_take_their_latest(load_topic):
    ros = BagWriter("ros1")
    messages = [ros.joints(["grip"], [n]) if n % 2 else ros.joints(["b", "a"], [n, -n]) for n in range(5)]
    data = load_topic(ros, messages)
    assert data["observation", "state"].tolist() == [[0, 0, 1], [2, -2, 1], [2, -2, 3]]
    assert data["action"][:, 0].tolist() == [1, 2, 3]
    assert data.metadata["names"]["observation.state"] == ["b", "a", "grip"]


def test_fields_and_topics_join_in_the_order_written(tmp_path):
    keys = {"joint_states.velocity.elbow": "state", "/joint_states": "state", "/arm/command.data.1": "action"}
    data = lr.load_dataset(write_robot(tmp_path / "run"), keys=keys | {"/joint_states.wrist": "action"}, fps=10)
    assert data["observation", "state"][1].tolist() == [-17, 17, 1017, 2017]
    assert data["action"][1].tolist() == [-2, 2017]
    assert data.metadata["names"]["observation.state"] == ["elbow.velocity", *JOINTS]


def test_poses_twists_trajectories_transforms_and_custom_types_give_named_numbers(load_topic):
    ros = BagWriter("sqlite3")
    ros.define("lab/Grip", "uint8 OPEN=1\nstd_msgs/Header header\nstring note\nbool closed\nfloat32[2] from")
    new = ros.message
    turn = new("geometry_msgs/Quaternion", 4, 5, 6, 7)
    vector = new("geometry_msgs/Vector3", 1, 2, 3)
    pose = new("geometry_msgs/PoseStamped", new("geometry_msgs/Pose", new("geometry_msgs/Point", 1, 2, 3), turn))
    wait = new("builtin_interfaces/Duration", 1, 0)
    points = [
        new("trajectory_msgs/JointTrajectoryPoint", np.array(p), *[np.zeros(0)] * 3, wait) for p in ([0.0, 0], [1.0, 2])
    ]
    frames = [new("geometry_msgs/TransformStamped", f, new("geometry_msgs/Transform", vector, turn)) for f in "ab"]
    for message, key, values, last_name in (
        (pose, "/topic", [1, 2, 3, 4, 5, 6, 7], "orientation.w"),
        (pose, "/topic.pose.position", [1, 2, 3], "pose.position.z"),
        (new("geometry_msgs/Twist", vector, vector), "/topic", [1, 2, 3] * 2, "angular.z"),
        (new("trajectory_msgs/JointTrajectory", ["hip", "knee"], points), "/topic", [1, 2], "knee"),
        (new("tf2_msgs/TFMessage", frames), "/topic.b", [1, 2, 3, 4, 5, 6, 7], "b.rotation.w"),
        (new("lab/Grip", "x", True, np.array([2, 3], np.float32)), "/topic", [1, 2, 3], "from__1"),
    ):
        data = load_topic(ros, [message] * 2, key)
        assert data["observation", "state"].tolist() == [values]
        assert data.metadata["names"]["observation.state"][-1] == last_name


def test_pictures_in_each_encoding_give_rgb_and_jpeg_keeps_its_bytes(load_topic, tmp_path):
    ros = BagWriter("mcap")
    rgb = RANDOM.integers(256, size=(4, 6, 3), dtype=np.uint8)
    red = np.full((4, 6, 3), (255, 0, 0))
    for message, expected in (
        (ros.image(rgb, "rgb8", padding=2), rgb),
        (ros.image(np.dstack([rgb[..., ::-1], rgb[..., 0]]), "bgra8"), rgb),
        (ros.image(rgb[..., 0].copy(), "mono8"), rgb[..., [0, 0, 0]]),
        (ros.image(np.tile(np.uint8([[81, 90], [81, 240]]), (4, 3, 1)), "yuv422_yuy2"), red),
        (ros.image(np.tile(np.uint8([[90, 81], [240, 81]]), (4, 3, 1)), "yuv422"), red),
        (ros.compressed(encoded(rgb, "PNG"), "rgb8; png compressed bgr8"), rgb),
    ):
        frame = load_topic(ros, [message] * 2, target="image")["observation", "image"][0]
        assert np.abs(frame.permute(1, 2, 0).numpy() - expected.astype(int)).max() <= (expected is red)
    jpeg = encoded(red.astype(np.uint8), "JPEG")
    data = load_topic(ros, [ros.compressed(jpeg, "jpeg")] * 2, target="image", root=tmp_path / "cache")
    assert np.allclose(data["observation", "image"][0, :, 0, 0], (255, 0, 0), atol=2)
    assert any(jpeg in file.read_bytes() for file in (tmp_path / "cache").rglob("*") if file.is_file())


def test_depth_in_each_encoding_gives_metres(load_topic):
    ros = BagWriter("mcap")
    metres = np.float32([[0.5, 2, 0, 4]] * 2)
    millimetres = np.uint16(metres * 1000)
    inverse = np.uint16([[205, 55, 0, 30]] * 2)  # 100 / metres + 5
    for message in (
        ros.image(millimetres.astype(">u2"), "16UC1"),
        ros.image(np.where(metres, metres, np.float32("nan")), "32FC1"),
        ros.compressed(bytes(12) + encoded(millimetres, "PNG"), "16UC1; compressedDepth png"),
        ros.compressed(struct.pack("<iff", 0, 100, 5) + encoded(inverse, "PNG"), "32FC1; compressedDepth"),
    ):
        assert np.array_equal(load_topic(ros, [message] * 2, target="depth")["observation", "depth"][0], metres)
    small = load_topic(ros, [message] * 2, target="depth", resize=[2, 2])
    assert small["observation", "depth"][0].tolist() == [[2, 4]] * 2


def test_a_long_bag_is_never_all_in_memory(tmp_path):
    ros = BagWriter("mcap storage")
    depth = [ros.image(np.full((400, 500), 1000 * n, np.uint16), "16UC1") for n in range(7)]
    colour = ros.image(np.zeros((400, 500, 3), np.uint8), "rgb8")
    steps = [{"/depth": depth[n % 7], "/camera": colour, "/u": ros.array([n, n])} for n in range(200)]
    bag = ros.write(tmp_path / "run", [(n / 10, *sent) for n, step in enumerate(steps) for sent in step.items()])
    tracemalloc.start()
    try:
        data = lr.load_dataset(bag, keys={"/depth": "depth", "/camera": "image", "/u": "action"}, fps=10)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 80e6  # of 280 MB of frames
    assert [data[n]["next", "observation", "depth"][9, 9] for n in (0, 100, 198)] == [1, 3, 3]


def test_a_task_and_flags_that_are_sent_once_fall_on_their_steps(tmp_path):
    ros = BagWriter("mcap")
    messages = [(n / 10, topic, ros.array([n, n])) for n in range(6) for topic in ("/x", "/u")]
    messages += [(time, "/done", ros.message("std_msgs/Bool", True)) for time in (0.15, 0.52)]
    messages.append((0.11, "/say", ros.message("std_msgs/String", "lift")))
    bag = ros.write(tmp_path / "run", sorted(messages, key=lambda message: message[0]))
    data = lr.load_dataset(bag, keys={"/x": "state", "/u": "action", "/done": "terminated", "/say": "task"}, fps=10)
    assert data["next", "terminated"][:, 0].tolist() == [False, False, True] * 2
    assert data.tasks == ["lift"]


def rewritten(tmp_path, *statements):
    bag = write_robot(tmp_path / "run", "sqlite3") / "run.db3"
    with contextlib.closing(sqlite3.connect(bag)) as database, database:
        for statement in statements:
            database.execute(*statement)
    return bag


def test_a_bag_without_definitions_has_the_standard_types(tmp_path):
    assert len(lr.load_dataset(rewritten(tmp_path, ["DELETE FROM message_definitions"]), keys=KEYS, fps=10)) == 17


def test_a_definition_may_be_in_idl(tmp_path):
    idl = "module lab { module msg { struct A { uint32 dim; uint32 start; sequence<double> data; }; }; };"
    bag = rewritten(
        tmp_path,
        ["UPDATE topics SET type = 'lab/msg/A' WHERE type LIKE '%Array'"],
        [
            "INSERT INTO message_definitions VALUES (99, 'lab/msg/A', 'ros2idl', ?, '')",
            [f"{'=' * 80}\nIDL: lab/msg/A\n{idl}"],
        ],
    )
    data = lr.load_dataset(bag, keys={"/joint_states": "state", "/arm/command.data": "action"}, fps=10)
    assert data["action"][1].tolist() == [2, -2]


@pytest.mark.parametrize(
    ("name", "definition", "message"),
    [
        ("lab/msg/A:pass\nopen('ran','w')\nclass B", "float64 x", "is not the name of a message type"),
        ("lab/msg/A", "A again", "nested more than 32 deep"),
        ("lab/msg/A", "string[999999999] words", "over the limit of 10,000"),
        ("lab/msg/A", "lab/B other", "not a type that they define"),
        ("lab/msg/A", "float64 x[open('ran','w')]", "cannot be parsed"),
        ("lab/msg/A", "", "lacks the definition of lab/msg/A"),
    ],
)
def test_only_plain_definitions_become_python(tmp_path, monkeypatch, name, definition, message):
    monkeypatch.chdir(tmp_path)
    bag = rewritten(
        tmp_path,
        ["UPDATE topics SET type = ? WHERE type LIKE '%Array'", [name]],
        [
            "UPDATE message_definitions SET topic_type = ?, encoded_message_definition = ?"
            " WHERE topic_type LIKE '%Array'",
            [name, definition],
        ],
    )
    with pytest.raises(lr.LeRobotRLError, match=f"/arm/command: .*{message}"):
        lr.load_dataset(bag, keys=KEYS, fps=10)
    assert len(lr.load_dataset(bag, keys={"/joint_states": "state"}, action_from="state", fps=10)) == 19
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keys": KEYS}, "fps= must give that of the steps, as in fps=7"),
        ({"keys": {"/joint_state": "state"}, "fps": 10}, "no topic '/joint_state'.*'/joint_states'"),
        ({"keys": {"/arm/command.dat": "state"}, "fps": 10}, "no field 'dat'.*'data'"),
        ({"keys": {"/joint_states.effort": "state"}, "fps": 10}, "no message has values for effort"),
        ({"keys": KEYS | {"/front/image_raw": "state"}, "fps": 10}, "is no vector"),
    ],
)
def test_options_that_do_not_fit_the_bag_are_refused(tmp_path, options, message):
    with pytest.raises(lr.LeRobotRLError, match=message):
        lr.load_dataset(write_robot(tmp_path / "run"), **options)


def test_a_jump_of_the_clock_is_refused_before_its_steps_are_made(tmp_path):
    bag = write_robot(tmp_path / "run", times=dict.fromkeys(VECTORS, (0, 0.1, 1e9)))
    with pytest.raises(lr.LeRobotRLError, match="10,000,000,001 steps, over the limit"):
        lr.load_dataset(bag, keys=VECTORS, fps=10)


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    bag = write_robot(tmp_path / "run", "ros1")
    monkeypatch.setitem(sys.modules, "rosbags.rosbag1", None)
    with pytest.raises(lr.LeRobotRLError, match=r"lerobot_rl\[ros\]"):
        lr.load_dataset(bag)


@pytest.mark.parametrize("container", ["ros1", "sqlite3", "mcap"])
def test_mutated_bags_load_or_give_a_clean_error(tmp_path, container, rounds=40):
    random = np.random.default_rng(0)
    bag = write_robot(tmp_path / "run", container, {topic: times[:20] for topic, times in TIMES.items()})
    path = bag if bag.is_file() else next(bag.glob("run.*"))
    original = np.fromfile(path, np.uint8)
    loaded = 0
    for number in range(rounds):
        content = original.copy()
        content[random.choice(np.flatnonzero((original != 0) & (original != 32)), 3)] = random.integers(256, size=3)
        content.tofile(path)
        with contextlib.suppress(lr.LeRobotRLError):
            loaded += bool(list(read_episodes([path], ImportOptions.of(keys=KEYS if number % 4 else None, fps=10))))
    assert 0 < loaded < rounds


def with_outcomes(path, outcomes, **options):
    """Two seconds at 10 Hz, beside each role's (time, value) messages."""
    ros = BagWriter("mcap")
    messages = [(n / 10, topic, ros.array([n, n])) for n in range(21) for topic in ("/state", "/command")]
    for role, values in outcomes.items():
        kind = "std_msgs/Float64" if role == "reward" else "std_msgs/Bool"
        messages += [(time, f"/{role}", ros.message(kind, value)) for time, value in values]
    bag = ros.write(path, sorted(messages, key=lambda message: message[0]))
    keys = {"/state": "state", "/command": "action"} | {f"/{role}": role for role in outcomes}
    return lr.load_dataset(bag, keys=keys, **options)


@pytest.mark.parametrize("fps", [2, 10, 50])
def test_each_reward_is_paid_once_at_any_rate(tmp_path, fps):
    rewards = [(0.31, 1.0), (0.32, 0.0), (0.33, 4.0), (1.2, -2.0)]
    paid = with_outcomes(tmp_path / "run", {"reward": rewards}, fps=fps)["next", "reward"][:, 0]
    assert paid.sum() == 3
    assert paid[int(np.ceil(1.2 * fps))] == -2


@pytest.mark.parametrize(("true_until", "steps"), [(1.1, [6, 14]), (3, [21])])
def test_an_end_that_stays_true_on_a_slow_topic_is_one_end(tmp_path, true_until, steps):
    flags = [(n / 4, 0.4 < n / 4 < true_until) for n in range(9)]
    data = with_outcomes(tmp_path / "run", {"terminated": flags}, fps=10)
    assert list(map(len, data.episodes())) == steps
    assert data["next", "terminated"].sum() == 1


def test_the_listing_gives_outcomes_their_roles_and_falls_back_on_transforms(tmp_path):
    ros = BagWriter("mcap")
    rotation = ros.message("geometry_msgs/Quaternion", 0, 0, 0, 1)
    messages = []
    for n in range(11):
        transform = ros.message("geometry_msgs/Transform", ros.message("geometry_msgs/Vector3", n, 0, 0), rotation)
        frames = [ros.message("geometry_msgs/TransformStamped", "tool", transform)]
        messages.append((n / 10, "/tf", ros.message("tf2_msgs/TFMessage", frames)))
        messages += [(n / 10, "/env/reward", ros.message("std_msgs/Float64", 1.0))] * (n % 5 == 0)
    with pytest.raises(lr.LeRobotRLError, match="keys={'/tf': 'state', '/env/reward': 'reward'}, fps=11, action_from"):
        lr.load_dataset(ros.write(tmp_path / "run", messages))
