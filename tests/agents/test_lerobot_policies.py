"""LeRobot's policies, local and served, through a stand-in for `lerobot`."""

import gc
import itertools
import time
import weakref
from concurrent.futures import Future

import numpy as np
import pytest
import safetensors.numpy
import torch

import lerobot_rl as lr
from lerobot_rl.agents import ahead
from lerobot_rl.agents.lerobot.local import LocalModel
from lerobot_rl.agents.lerobot.source import source_at
from lerobot_rl.agents.settings import LeRobotSettings
from lerobot_rl.training.checkpoints import Checkpoint
from tests import fake_lerobot
from tests.fake_lerobot import CAMERA, CHUNK, Desk, RealDesk, save_policy

SERVED = "endpoint: tcp/127.0.0.1:7447\ndeployment: lift\ncameras: {front: camera1}\n"
SCHEDULE = {"offline_steps": 0, "batch_size": 8, "eval": {"episodes": 1, "videos": 0}}
RESIDUAL = {"name": "residual", "bound": 0.5, "hold": 3, "actor_after": 2}


@pytest.fixture
def fake(monkeypatch):
    monkeypatch.setattr("lerobot_rl.agents.lerobot.served._sessions", weakref.WeakValueDictionary())
    return fake_lerobot.install(monkeypatch)


@pytest.fixture
def served(tmp_path, fake):
    (tmp_path / "served.yaml").write_text(SERVED)
    return tmp_path / "served.yaml"


@pytest.fixture
def local(tmp_path, fake):
    return save_policy(tmp_path / "policy")


def cameras_of(path):
    return {key[-1]: field.shape[1:] for key, field in Checkpoint.load(path).spaces.cameras.items()}


def test_a_fine_tuned_policy_gets_its_datasets_cameras_as_they_are_captured(fake, local):
    agent, env = lr.load_agent(local), lr.make_env(Desk, size=(30, 40))
    agent.spaces.check_fits(lr.make_agent("bc", env).spaces, ("the policy", "the env"), "")
    next(lr.rollout(env, agent.policy, task="lift it"))
    assert fake.log[0] == {"frames": (30, 40), "task": ["lift it"]}


def test_cameras_that_the_dataset_lacked_are_not_asked_for(tmp_path):
    cameras = [CAMERA, *(f"observation.images.{name}" for name in ("camera2", "camera3", "empty_camera_0"))]
    folder = save_policy(tmp_path / "masking", cameras=cameras, empty_cameras=1)
    assert list(cameras_of(folder)) == ["front"]
    statistics = {f"{cameras[1]}.mean": np.zeros(3)}
    safetensors.numpy.save_file(statistics, folder / "policy_preprocessor_step_5_normalizer_processor.safetensors")
    assert cameras_of(folder) == {"front": (0, 0), "camera2": (256, 256)}
    assert list(cameras_of(save_policy(tmp_path / "strict", cameras=cameras))) == ["camera2", "camera3", "front"]


def test_a_policy_file_gives_the_cameras_other_names(tmp_path, fake):
    save_policy(tmp_path / "policy", rename_map={}, resize_imgs_with_padding=[512, 512])
    (tmp_path / "mine.yaml").write_text("path: policy\ncameras:\n  front: observation.images.camera1\n")
    assert len(next(lr.rollout(lr.make_env(Desk), lr.load_agent(tmp_path / "mine.yaml").policy))) == Desk.step_limit


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("endpoint: 127.0.0.1:7447\ndeployment: lift", "tcp/HOST:PORT"),
        ("endpoint: tcp/127.0.0.1:7447", "name the deployment"),
        ("deployment: lift", "either a path"),
        ("path: nowhere", "not a LeRobot policy"),
        (SERVED + "timout: 3", "Did you mean 'timeout'"),
        (SERVED + "timeout: soon", "number of seconds"),
        (SERVED + "deployment: other", "given twice"),
        (SERVED.replace("camera1", "camera2"), "no camera 'camera2'"),
        (SERVED.replace("{front: camera1}", "[front]"), "each of yours"),
        (SERVED.replace("front: camera1", "front: camera1, top: camera1"), "Two cameras"),
    ],
)
def test_a_bad_policy_file_is_refused(served, text, message):
    served.write_text(text)
    with pytest.raises(lr.LeRobotRLError, match=message):
        lr.load_agent(served)


def test_a_chunk_from_the_last_observations_is_the_one_that_the_policy_would_play(fake, local):
    episode = next(lr.rollout(lr.make_env(Desk), lr.load_agent(local).policy))
    model = LocalModel(source_at(local), LeRobotSettings(path=str(local), stores_proposals=True), torch.device("cpu"))
    fake.log.clear()
    chunk = model.chunk(episode[CHUNK - 1 : CHUNK + 1].split(1), False)
    assert torch.equal(chunk[0, :4], episode["action"][CHUNK:])
    assert (chunk.shape[1], len(fake.log)) == (CHUNK, 1)


class SlowPlanner:
    """Finishes each plan a number of steps after it was asked for."""

    def __init__(self, monkeypatch, delay):
        self.delay, self.time, self.jobs = delay, 0, []
        monkeypatch.setattr(ahead, "planner", lambda: self)
        monkeypatch.setattr(ahead, "_PATIENCE", 0)

    def submit(self, plan):
        self.jobs.append((self.time + self.delay, Future(), plan()))
        return self.jobs[-1][1]

    def play(self, steps, driven=()):
        """A robot whose plans count up from where it is, and which an operator moves by 100 at the steps `driven`."""
        queue, place, moves = ahead.PlanAhead(), 0.0, []
        for self.time in range(steps):
            for due, future, chunk in self.jobs:
                if due == self.time:
                    future.set_result(chunk)
            if self.time - 1 in driven:
                queue.hand_back()
            here = torch.tensor([[place]])
            move = queue.act(lambda here=here: here + torch.arange(1, CHUNK + 1)[None, :, None], bool, here)
            moves.append(100 if self.time in driven else float(move.action) - place)
            place += moves[-1]
        return moves, queue.held_steps


@pytest.mark.parametrize("delay", range(1, 2 * CHUNK))
def test_chunks_join_up_and_a_late_one_holds_the_robot(monkeypatch, delay):
    moves, held_steps = SlowPlanner(monkeypatch, delay).play(80)
    assert set(moves) == {0, 1}
    assert moves.count(0) == delay + held_steps
    assert (held_steps == 0) == (delay <= CHUNK // 2)
    assert sum(moves[40:]) >= CHUNK


@pytest.mark.parametrize(("start", "length"), list(itertools.product(range(6, 12), (1, 2, 7))))
def test_nothing_that_was_planned_before_an_operator_drove_is_played(monkeypatch, start, length):
    moves, held_steps = SlowPlanner(monkeypatch, 3).play(30, driven=range(start, start + length))
    assert (set(moves), moves[-1], held_steps) == ({0, 1, 100}, 1, 0)


def test_a_served_policy_gives_its_rate_and_names_and_leaves_the_server_free(fake, served):
    data_spec = Checkpoint.load(served).spaces.data_spec
    assert (data_spec.fps, data_spec.names["action"], fake.server.owner) == (30, ["a.pos", "b.pos"], None)
    first, second = lr.load_agent(served), lr.load_agent(served)
    episodes = list(lr.rollout(lr.make_env(Desk, num_envs=2), second.policy, 3))
    assert all(episode["action"][:, 0].tolist() == list(range(1, 13)) for episode in episodes)
    del first, second
    gc.collect()
    assert fake.server.owner is None


@pytest.mark.parametrize("fault", ["silent", "gone"])
def test_a_lost_server_holds_the_robot_and_stops_it(fake, served, fault):
    served.write_text(SERVED + "timeout: 0.2")
    desk, policy = RealDesk(), lr.load_agent(served).policy

    def watch(running):
        time.sleep(0.002)
        if desk.joints[0] == 10 and fault == "gone":
            fake.server.is_up = False
        elif desk.joints[0] == 10:
            fake.server.answers.clear()

    env = lr.make_env(lambda: desk)
    episodes = lr.rollout(env, policy, watch=watch)
    assert len(next(episodes)) == len(desk.sent)
    with pytest.raises(lr.LeRobotRLError, match="Lost the policy server 'lift' at tcp/127.0.0.1:7447"):
        next(episodes)
    assert desk.sent[-1] == desk.sent[-2] <= (10 if fault == "gone" else 10 + CHUNK)

    fake.server.is_up = True
    fake.server.answers.set()
    next(lr.rollout(env, policy, stop=lambda: desk.joints[0] == 3))
    assert desk.sent[-1] == 3


class Cart:
    """A joint and a wheel, with LeRobot's interface."""

    def __init__(self):
        self.action_features = {"a.pos": float, "b.vel": float}
        self.observation_features = self.action_features | {"front": (12, 16, 3)}
        self.sent = [dict.fromkeys(self.action_features, 0.0)]
        self.connect = self.disconnect = lambda **options: None
        self.noise = np.random.default_rng(0)

    def get_observation(self):
        return self.sent[-1] | {"front": self.noise.integers(256, size=(12, 16, 3), dtype="u1")}

    def send_action(self, action):
        self.sent.append(dict(action))
        return action


def test_a_late_chunk_stops_the_wheels_and_keeps_the_joints_under_a_residual_too(fake, local, monkeypatch):
    cart, limits = Cart(), {"a.pos": (-90, 90), "b.vel": (-50, 50)}
    env = lr.make_env("robot", driver=cart, fps=100, limits=limits, max_speed=900, reset_pause=0)
    agent = lr.make_agent("residual", env, init_from=lr.load_agent(local), bound=0.5)
    chunk = LocalModel.chunk
    monkeypatch.setattr(LocalModel, "chunk", lambda *given: time.sleep(0.15) or chunk(*given))
    late = agent.policy.base.policy
    episode = next(lr.rollout(env, agent.policy, stop=lambda: late.held_steps == 3))
    env.close()
    joint, wheel = episode["action"].T
    assert joint[-1] == joint[-2] == joint[-3] > CHUNK - 1
    assert wheel[-3] > 0 == wheel[-2] == wheel[-1]
    assert torch.equal(episode["action"][-2:], episode["base_action"][-2:])


def test_a_server_that_is_down_or_has_other_weights_is_refused_before_anything_moves(fake, served):
    policy, desk = Checkpoint.load(served).load_agent("cpu").policy, RealDesk()
    fake.server.weights = "sha256:2"
    with pytest.raises(lr.LeRobotRLError, match="other weights"):
        lr.rollout(lr.make_env(lambda: desk), policy)
    fake.server.is_up = False
    with pytest.raises(lr.LeRobotRLError, match="Cannot reach the policy server .* nobody listens"):
        lr.load_agent(served)
    assert not desk.sent


@pytest.mark.parametrize("kind", ["local", "served"])
def test_a_residual_learns_from_stored_proposals_without_its_base(request, tmp_path, monkeypatch, fake, kind):
    base, run = request.getfixturevalue(kind), tmp_path / "run"
    demos = lr.ExperienceReplay(tmp_path / "demos", 100)
    list(lr.rollout(lr.make_env(Desk), None, 2, seed=0, replay=demos))
    lr.train(RESIDUAL, Desk, demos, init_from=str(base), online_steps=24, output_dir=run, **SCHEDULE)
    assert len(fake.log) + fake.server.requests == 3 * 2  # two episodes and one to score, of two chunks each

    monkeypatch.undo()  # which leaves no lerobot
    agent, replay = lr.load_agent(run), lr.load_dataset(run / "replay")
    episode = replay.episodes()[0]
    corrections = episode["action"] - episode["base_action"]
    assert episode["base_action"][:CHUNK, 0].tolist() == list(range(1, CHUNK + 1))
    assert 0 < corrections.abs().max() <= 0.5
    torch.testing.assert_close(corrections, corrections[::3].repeat_interleave(3, 0))

    batch = agent.view(replay, sampler=lr.EpochSampler()).sample(len(replay)).to(agent.device)
    steps = agent._base_columns().read(batch, agent.device)
    assert torch.equal(steps.states[:, -2:], batch["base_action"])
    starts = batch["frame_id"].reshape(-1) % 3 == 0
    torch.testing.assert_close(steps.differences[starts], (batch["action"] - batch["base_action"])[starts])
    assert agent.update(batch)["critic_loss"] > 0
    assert not any(name.startswith("base.") for name in agent.policy.state_dict())


def test_a_saved_residual_follows_its_policy_file_to_another_address(tmp_path, fake, served):
    env = lr.make_env(Desk)
    agent = lr.make_agent("residual", env, init_from=Checkpoint.load(served).load_agent("cpu"), bound=1)
    saved = lr.save_agent(agent, tmp_path / "saved")
    served.write_text(SERVED.replace("7447", "7448"))
    policy = lr.load_agent(saved).policy
    next(lr.rollout(env, policy))
    assert fake.server.owner.config.endpoint == "tcp/127.0.0.1:7448"
    served.write_text(SERVED.replace("7447", "7448").replace("front", "top"))
    with pytest.raises(lr.LeRobotRLError, match="now takes .*top"):
        lr.rollout(env, lr.load_agent(saved).policy)


def test_a_residual_refuses_a_warm_up_and_a_base_whose_weights_have_changed(tmp_path, fake, local):
    with pytest.raises(lr.LeRobotRLError, match="warmup_steps=0"):
        lr.train(RESIDUAL, Desk, init_from=str(local), online_steps=24, warmup_steps=5, output_dir=tmp_path / "run")
    env = lr.make_env(Desk)
    agent = lr.make_agent("residual", env, init_from=lr.load_agent(local), bound=1)
    (local / "model.safetensors").write_text("other weights")
    with pytest.raises(lr.LeRobotRLError, match="other weights"):
        lr.rollout(env, agent.policy)
