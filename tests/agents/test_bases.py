"""Trained policies as frozen bases."""

import json

import pytest
import torch
from tensordict.nn import TensorDictModule

import lerobot_rl as lr
from lerobot_rl.agents.bases import make_base
from lerobot_rl.cli.config.compose import compose
from lerobot_rl.runs.evaluate import evaluate
from lerobot_rl.runs.options import EvalOptions
from lerobot_rl.testing.envs import Reach, countdown, random_play
from lerobot_rl.training.checkpoints import Checkpoint
from tests.own_agents import STATE, Weighted

CPU = torch.device("cpu")


def in_order(agent, replay):
    batch = agent.view(replay, sampler=lr.EpochSampler()).sample(len(replay))
    return batch[batch["frame_id"].argsort()]


@pytest.mark.parametrize(
    ("name", "settings", "chunk"),
    [("bc", {"chunk": 2}, 2), ("flow", {"chunk": 6, "history": 2}, 3), ("sac", {}, 1), (Weighted, {}, 1)],
)
def test_a_base_proposes_what_its_policy_plays(tmp_path, name, settings, chunk):
    env, replay = countdown(), lr.ExperienceReplay(tmp_path, 100)
    agent = lr.make_agent(name, env, **settings)
    lr.eval_policy(env, agent.policy, 1, seed=0, replay=replay)
    steps, base = in_order(agent, replay), make_base(agent, agent.spaces, CPU).train()
    features, actions = base.propose(steps)
    assert (base.chunk, features.shape) == (chunk, (len(steps), base.feature_size))
    torch.testing.assert_close(actions[::chunk].flatten(0, 1)[: len(steps)], steps["action"])
    assert not any(weight.requires_grad for weight in base.parameters())
    assert all(weight.requires_grad for weight in agent.policy.parameters())


def test_a_base_made_from_settings_becomes_the_agent_with_its_weights():
    agent = lr.make_agent("flow", countdown())
    trained, blank = (make_base(given, agent.spaces, CPU) for given in (agent, {"name": "flow"}))
    assert blank.digest() != trained.digest()
    blank.take_weights(agent)
    assert blank.digest() == trained.digest()
    with pytest.raises(lr.LeRobotRLError, match="never imported"):
        make_base({"name": "this:Agent"}, agent.spaces, CPU)


def test_a_users_module_gives_its_own_features_or_else_thumbnails(tmp_path):
    env = lr.make_env(Reach, camera=True)
    spaces, steps = lr.make_agent("bc", env).spaces, random_play(tmp_path, env, 1)[:]
    for outputs, size in ((["action", "features"], 2), (["action", "_"], 3 * 8 * 8)):
        module = TensorDictModule(lambda frames: (frames[:, 0, 5, :1], frames[:, 0, 5, :2]), [*spaces.cameras], outputs)
        assert make_base(module, spaces, CPU).propose(steps).features.shape == (3, size)


@pytest.fixture
def act(tmp_path):
    """A LeRobot run's files, but for the weights. benchmarks/lerobot_policy.py checks real ones."""
    inputs = {"observation.state": [6], "observation.images.wrist": [3, 48, 64]}
    config = {
        "type": "act",
        "input_features": {name: {"shape": shape} for name, shape in inputs.items()},
        "output_features": {"action": {"shape": [6]}},
    }
    for step in ("000900", "001000"):
        (folder := tmp_path / "checkpoints" / step / "pretrained_model").mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "model.safetensors").touch()
        for name in ("policy_preprocessor.json", "policy_postprocessor.json"):
            (folder / name).write_text(json.dumps({"steps": [{"registry_name": "device_processor"}]}))
    return folder


def test_a_lerobot_checkpoint_is_found_from_any_of_its_levels(tmp_path, act):
    for path in (tmp_path, act.parent, act, act / "model.safetensors"):
        checkpoint = Checkpoint.load(path)
        assert checkpoint.path == act
        assert list(checkpoint.spaces.observations) == [STATE, ("observation", "wrist")]
    with pytest.raises(lr.LeRobotRLError, match="needs lerobot installed|LeRobot cannot load"):
        lr.load_agent(act)


@pytest.mark.parametrize("given", [[], ["env.fps=30"], ["env.units=degrees"]])
def test_a_lerobot_checkpoint_moves_no_arm_until_its_rate_and_units_are_given(act, given):
    options = compose(EvalOptions, [f"checkpoint={act}", "env=robot", "env.port=nowhere", *given])
    with pytest.raises(lr.LeRobotRLError, match="env.fps= and env.units="):
        evaluate(options)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", None, "pickle are never loaded"),
        ("policy_postprocessor.json", None, "holds its normalisation"),
        ("policy_preprocessor.json", '{"steps": [{"class": "this.Step"}]}', "never imports code"),
        ("policy_preprocessor.json", "{}", "damaged"),
        ("config.json", '{"model_type": "resnet"}', "does not describe a LeRobot policy"),
    ],
)
def test_a_lerobot_checkpoint_that_is_incomplete_or_names_code_is_refused(act, name, content, message):
    (act / name).unlink()
    if content:
        (act / name).write_text(content)
    with pytest.raises(lr.LeRobotRLError, match=message):
        lr.load_agent(act)
