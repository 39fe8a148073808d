"""Exported policies act as ours do, in a process that cannot import this package."""

import json
import subprocess
import sys
import zipfile

import gymnasium
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import lerobot_rl as lr
from lerobot_rl.spec.data_spec import DataSpec
from lerobot_rl.testing.backbones import save_resnet
from lerobot_rl.testing.envs import Reach
from tests import fake_lerobot
from tests.own_agents import Weighted

STEPS = 9
SMALL = {"hidden": [16]}
PLAYER = """
import collections, json, sys

sys.modules.update(dict.fromkeys(["lerobot_rl", "tensordict", "torchrl", "transformers"]))
import safetensors.torch, torch

for path in sys.argv[1:]:
    files = {"policy.json": ""}
    policy = torch.export.load(path, extra_files=files).module()
    about = json.loads(files["policy.json"])
    episode, queue, played = safetensors.torch.load_file(path + ".episode"), [], []
    for step in [*range(len(episode["state"]))] * 2:
        inputs = {}
        for name, entry in reversed(about["inputs"].items()):
            if name in episode and "history" in entry:
                inputs[name] = episode[name][torch.arange(step + 1 - entry["shape"][0], step + 1).clamp_min(0)]
            elif name in episode:
                inputs[name] = episode[name][step]
            else:
                inputs[name] = torch.tensor(step if name == "step" else about["tasks"].index("push"))
        if not (queue and step):
            queue = list(policy(**inputs)[: about["output"]["play"]])
        played.append(queue.pop(0))
    safetensors.torch.save_file({"action": torch.stack(played)}, path + ".played")
"""


class Arm(gymnasium.Env):
    """Two joints, far from zero, that go half-way to their goals. Its camera sees noise."""

    step_limit = STEPS
    data_spec = DataSpec(25, names=dict.fromkeys(["action", "observation.state"], ["pan", "lift"]))  # noqa: RUF024

    def __init__(self, camera=True, choices=None):
        joints = gymnasium.spaces.Box(20, 90, (2,))
        frames = {"front": gymnasium.spaces.Box(0, 255, (48, 64, 3), np.uint8)} if camera else {}
        self.observation_space = gymnasium.spaces.Dict(agent_pos=joints, **frames)
        self.action_space = gymnasium.spaces.Discrete(choices) if choices else joints

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.seen, self.time = self.observation_space.sample(), 0
        return self.seen, {}

    def step(self, action):
        drawn = self.observation_space.sample()
        self.seen = drawn | {"agent_pos": ((drawn["agent_pos"] + action) / 2).astype("f4")}
        self.time += 1
        return self.seen, 1.0, False, self.time == STEPS, {}


def made(folder, name, env_options, *, base=None, **settings):
    """An agent that is normalised by random play on two tasks, and the env. `base` makes it a residual on that."""
    env, data = lr.make_env(Arm, **env_options), lr.ExperienceReplay(folder, 100)
    for task in ("lift", "push") if settings.get("tasks") else ("push",):
        list(lr.rollout(env, None, 2, seed=0, replay=data, task=task))
    agent = lr.make_agent(name, env, data, device="cpu", **SMALL, **settings)
    if base:
        agent = lr.make_agent("residual", env, data, device="cpu", init_from=agent, bound=3, **SMALL, **base)
        torch.nn.init.normal_(agent.policy.corrector.network[-1].weight, std=0.3)
    return agent, env


def check_play_alike(tmp_path, cases):
    torch.manual_seed(0)
    expected = {}
    for number, (name, env_options, settings) in enumerate(cases):
        agent, env = made(tmp_path / f"data{number}", name, env_options, **settings)
        path = lr.export_policy(agent, tmp_path / f"{number}.pt2")
        assert agent.policy.training
        episode = next(lr.rollout(env, agent.policy.eval(), seed=1, task="push"))
        safetensors.torch.save_file(dict(episode["observation"].contiguous().items()), f"{path}.episode")
        expected[str(path)] = episode["action"]
    subprocess.run([sys.executable, "-I", "-c", PLAYER, *expected], check=True)
    for path, actions in expected.items():
        assert len(actions.unique(dim=0)) > 1
        played = safetensors.torch.load_file(f"{path}.played")["action"]
        torch.testing.assert_close(played, torch.cat([actions, actions]), atol=1e-3, rtol=0, msg=path)


def test_exported_policies_play_as_ours_do_without_this_package(tmp_path):
    framed = {"crop": [4, 8, 40, 50], "resize": [24, 32]}
    flow = {"chunk": 6, "history": 2, "relative": True, "tasks": True, "flow_steps": 2}
    cases = [
        ("flow", {}, flow | framed),
        ("sac", {"camera": False}, {}),
        ("bc", {}, {"chunk": 3, "base": {"hold": 2}} | framed),
    ]
    check_play_alike(tmp_path, cases)


@pytest.mark.slow
def test_so_do_all_other_kinds(tmp_path):
    resnet, vit = str(save_resnet(tmp_path / "resnet", seed=0)), str(tmp_path / "vit")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.ViTModel(transformers.ViTConfig(**sizes, image_size=32, patch_size=8)).save_pretrained(vit)
    cases = [
        ("rebrac", {}, {"history": 2}),
        ("calql", {"camera": False}, {}),
        ("fql", {}, {"chunk": 4, "tasks": True}),
        ("fql", {"camera": False}, {"chunk": 3, "base": {"hold": 2}}),
        ("bc", {"choices": 9}, {"chunk": 2}),
        ("bc", {}, {"backbone": resnet, "history": 2, "resize": 32}),
        ("bc", {}, {"backbone": vit, "tasks": ["push"]}),
        ("iql", {}, {"backbone": resnet, "freeze": False, "tasks": True}),
        ("sac", {}, {"discrete_gripper": True, "keypoints": 4, "crop": {"front": [0, 0, 40, 40]}}),
        ("sac", {}, {"backbone": resnet, "resize": 32, "history": 2, "tasks": True, "base": {"hold": 4}}),
        ("flow", {"camera": False}, {"chunk": 8, "angles": [1], "history": 3, "base": {"hold": 3}}),
    ]
    check_play_alike(tmp_path, cases)


def test_a_saved_agent_is_exported_with_its_whole_chunk_and_describes_itself(tmp_path):
    agent, _ = made(tmp_path / "data", "flow", {}, chunk=6, resize=24, tasks=True, flow_steps=1)
    path = lr.export_policy(lr.save_agent(agent, tmp_path / "saved"), tmp_path / "new" / "policy.pt2")
    files = {"policy.json": ""}
    policy = torch.export.load(path, extra_files=files).module()
    about = json.loads(files["policy.json"])
    assert (about["version"], about["fps"], about["tasks"]) == (1, 25, ["lift", "push"])
    assert about["inputs"]["state"] == {"shape": [2], "dtype": "float32", "names": ["pan", "lift"]}
    assert [about["output"][name] for name in ("shape", "play", "names")] == [[6, 2], 3, ["pan", "lift"]]
    with zipfile.ZipFile(path) as archive:
        assert not any(lr.__path__[0].encode() in archive.read(name) for name in archive.namelist())

    frame = torch.zeros(about["inputs"]["front"]["shape"], dtype=torch.uint8)
    inputs = {"state": torch.zeros(2), "front": frame, "task_index": torch.tensor(1)}
    assert policy(**inputs).shape == (6, 2)
    frames = [frame / 255, frame.permute(1, 2, 0), frame.repeat(1, 2, 2)]
    others = [{"state": torch.zeros(1)}, {"task_index": torch.tensor(2)}, {"task_index": torch.tensor(-1)}]
    for wrong in [*({"front": each} for each in frames), *others]:
        with pytest.raises((RuntimeError, AssertionError, IndexError)):
            policy(**inputs | wrong)


def test_what_cannot_be_exported_is_refused(tmp_path, monkeypatch):
    fake_lerobot.install(monkeypatch)
    env, theirs = lr.make_env(Reach), fake_lerobot.save_policy(tmp_path / "theirs")
    on_theirs = lr.make_agent("residual", lr.make_env(fake_lerobot.Desk), init_from=lr.load_agent(theirs))
    refused = [
        (lr.make_agent("tdmpc2", env, **SMALL), "searches at random"),
        (lr.make_agent(Weighted, env), "policy of your own"),
        (theirs, "is a LeRobot policy"),
        (on_theirs, "base is a LeRobot policy"),
        (lr.make_agent("bc", env).policy, "takes an agent"),
    ]
    for given, message in refused:
        with pytest.raises(lr.LeRobotRLError, match=message):
            lr.export_policy(given, tmp_path / "policy.pt2")
    with pytest.raises(lr.LeRobotRLError, match="ends in .pt2"):
        lr.export_policy(lr.make_agent("bc", env), tmp_path / "policy.onnx")
    assert not list(tmp_path.glob("*policy*"))
