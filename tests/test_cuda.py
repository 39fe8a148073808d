"""Whole runs on CUDA. Each test also runs on the CPU, so that it stays true to the code where there is no GPU."""

import copy

import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.envs import ExplorationType, set_exploration_type

import lerobot_rl as lr
from lerobot_rl.testing.envs import Reach, random_play
from lerobot_rl.training.batches import TrainingBatches
from tests.own_agents import STATE, td3

NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
SMALL = {"batch_size": 32, "log_every": 50, "eval": {"episodes": 20, "videos": 0}}
VALUES = {"hidden": [32, 32], "lr": 3e-3, "discount": 0.5, "tau": 0.1}
AGENTS = {
    "bc": {"hidden": [32, 32], "lr": 3e-3, "chunk": 2, "decay_steps": 300},
    "flow": {"hidden": [32, 32], "lr": 5e-3, "chunk": 2, "history": 2, "keypoints": 4, "decay_steps": 300},
    "sac": VALUES,
    "iql": VALUES | {"beta": 10},
    "rebrac": VALUES,
    "calql": VALUES | {"actor_lr": 3e-3, "temperature": 0.1, "min_q_weight": 0.1, "n_actions": 2},
    "fql": VALUES | {"chunk": 2, "alpha": 0.1, "flow_steps": 2},
    "tdmpc2": VALUES | {"critics": 2, "latent": 16, "horizon": 2, "samples": 32, "iterations": 2},
}
GOOD_RETURN = -0.8  # in `Reach`, where random play earns about -2, and the best 0

pytestmark = pytest.mark.slow


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_CUDA)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def full_precision(monkeypatch):
    """cuDNN's convolutions keep only 10 bits by default, which is too few to compare them with the CPU's."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def expert(step):
    return step.set("action", 2 - 2 * step[STATE])


def demonstrations(folder, policy=expert):
    replay = lr.ExperienceReplay(folder, capacity=1000)
    list(lr.rollout(lr.make_env(Reach), policy, 60, seed=0, replay=replay))
    return replay


def lengths(name, updates):
    """For a run of so many updates, of which an agent that learns from rewards makes all but 100 online."""
    if name in ("bc", "flow"):
        return {"offline_steps": updates}
    return {"offline_steps": 100, "online_steps": (updates - 100) // 2, "replay_ratio": 2}


def tensors_in(state):
    if isinstance(state, dict):
        return [tensor for key in sorted(state, key=str) for tensor in tensors_in(state[key])]
    return [state.cpu()] if isinstance(state, torch.Tensor) else []


def actions_of(policy, env):
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        return torch.cat([episode["action"] for episode in lr.rollout(env, policy, 3, seed=7)])


def check_run(run, device, env, updates, *, into=None, plans_at_random=False):
    """It was made on the device, and its checkpoint gives the same agent on a CPU."""
    assert run.metrics[-1]["step"] == updates
    assert {weight.device.type for weight in run.agent.policy.parameters()} == {device}
    loaded = lr.load_agent(run.folder, device="cpu", agent=into)
    assert all(weight.is_cpu for weight in loaded.policy.parameters())
    torch.testing.assert_close(tensors_in(loaded.state_dict()), tensors_in(run.agent.state_dict()), rtol=0, atol=0)
    there, here = actions_of(run.agent.policy, env), actions_of(loaded.policy, env)
    assert there.is_cpu
    if not plans_at_random:  # each device has random numbers of its own
        torch.testing.assert_close(here, there, rtol=0, atol=0.01)
    return loaded


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_learns_resumes_and_loads_on_a_cpu(name, device, tmp_path):
    env, imitates = lr.make_env(Reach), name in ("bc", "flow")
    data = demonstrations(tmp_path / "data", expert if imitates else None)
    options = SMALL | lengths(name, 300) | {"device": device, "output_dir": tmp_path / "run"}
    agent = {"name": name, **AGENTS[name]}
    first = lr.train(agent, env, data, callback=lambda row: row["step"] >= 200, **options)
    assert first.metrics[-1]["step"] == 200
    seen = []
    run = lr.train(agent, env, data, callback=lambda row: seen.append(row["step"]), resume=True, **options)
    assert min(seen) >= 200
    loaded = check_run(run, device, env, 300, plans_at_random=name == "tdmpc2")
    assert run.scores["avg_sum_reward"] > GOOD_RETURN
    assert lr.eval_policy(env, loaded.policy, 20)["avg_sum_reward"] > GOOD_RETURN


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_trains_from_a_camera(name, device, tmp_path):
    env = lr.make_env(Reach, camera=True)
    options = SMALL | lengths(name, 112) | {"batch_size": 8, "device": device, "output_dir": tmp_path / "run"}
    options |= {"validation": 0.2} if name in ("bc", "flow") else {}
    run = lr.train({"name": name, **AGENTS[name]}, env, random_play(tmp_path / "data", env, 10), **options)
    check_run(run, device, env, 112, plans_at_random=name == "tdmpc2")


@pytest.mark.parametrize("freeze", [True, False])
def test_an_agent_trains_on_a_backbone(freeze, device, tmp_path):
    from lerobot_rl.testing.backbones import save_resnet

    env = lr.make_env(Reach, camera=True)
    agent = {"name": "sac", **AGENTS["sac"], "backbone": save_resnet(tmp_path / "backbone", seed=0), "freeze": freeze}
    options = SMALL | lengths("sac", 112) | {"batch_size": 8, "device": device, "output_dir": tmp_path / "run"}
    check_run(lr.train(agent, env, random_play(tmp_path / "data", env, 10), **options), device, env, 112)


@pytest.mark.parametrize("base", ["bc", "flow"])
def test_a_residual_corrects_a_clone_resumes_and_loads_on_a_cpu(base, device, tmp_path):
    env, options = lr.make_env(Reach), SMALL | {"device": device}
    data = demonstrations(tmp_path / "data", TensorDictModule(lambda place: 2.3 - place, [STATE], ["action"]))
    clone = lr.train(
        {"name": base, **AGENTS[base]}, env, data, offline_steps=300, output_dir=tmp_path / "clone", **options
    )
    agent = {"name": "residual", **VALUES, "actor_lr": 3e-3, "actor_after": 50, "bound": 1.0, "noise": 0.5, "n_step": 1}
    agent["trial_episodes"] = 0  # its 50 episodes are too few to show anything better than the base
    options |= lengths("residual", 400) | {"init_from": clone.folder, "output_dir": tmp_path / "run"}
    lr.train(agent, env, data, callback=lambda row: row["step"] >= 200, **options)
    run = lr.train(agent, env, data, resume=True, **options)
    check_run(run, device, env, 400)
    assert run.scores["avg_sum_reward"] > clone.scores["avg_sum_reward"] + 0.2


def test_a_torchrl_loss_falls_resumes_and_loads_on_a_cpu(device, tmp_path):
    env, data = lr.make_env(Reach), demonstrations(tmp_path / "data", None)
    options = SMALL | lengths("td3", 300) | {"output_dir": tmp_path / "run"}
    lr.train(td3(device), env, data, callback=lambda row: row["step"] >= 200, **options)
    run = lr.train(td3(device), env, data, resume=True, **options)
    check_run(run, device, env, 300, into=td3())
    losses = [row["loss_qvalue"] for row in run.metrics]
    assert run.agent.updates == 300
    assert losses[-1] < losses[0] / 2


def test_a_run_goes_on_from_one_device_on_another(device, tmp_path):
    env, data = lr.make_env(Reach), demonstrations(tmp_path / "data", None)
    agent, options = {"name": "sac", **AGENTS["sac"]}, SMALL | lengths("sac", 300) | {"output_dir": tmp_path / "run"}
    lr.train(agent, env, data, device=device, callback=lambda row: row["step"] >= 50, **options)
    lr.train(agent, env, data, device="cpu", callback=lambda row: row["step"] >= 150, resume=True, **options)
    run = lr.train(agent, env, data, device=device, resume=True, **options)
    check_run(run, device, env, 300)
    assert run.scores["avg_sum_reward"] > GOOD_RETURN


def test_batches_that_are_drawn_ahead_are_those_of_the_cpu(device, tmp_path):
    data = random_play(tmp_path, lr.make_env(Reach, camera=True), 10)
    drawn = {}
    for place in ("cpu", device):
        agent = lr.make_agent("bc", dataset=data, device=place, chunk=2, shift=0)
        torch.manual_seed(0)
        batches = TrainingBatches(agent, data.view(seed=0), None, 64, 0.5)
        drawn[place] = [batches.sample(online=False) for _ in range(20)]
    for there, here in zip(drawn[device], drawn["cpu"], strict=True):
        assert {value.device.type for value in there.values(True, True)} == {device}
        assert (there.cpu() == here).all()


@NEEDS_CUDA
def test_compiling_for_cuda_changes_no_loss(tmp_path):
    data = demonstrations(tmp_path)
    plain, compiled = (lr.make_agent("bc", dataset=data, device="cuda", compile=flag) for flag in (False, True))
    compiled.load_state_dict(copy.deepcopy(plain.state_dict()))
    view = plain.view(data, batch_size=32, device="cuda")
    for _ in range(3):
        batch = view.sample()
        torch.testing.assert_close(compiled.update(batch), plain.update(batch), rtol=0.01, atol=0)
