"""The residual agent. test_fine_tuning.py has its trials and the retraining of its base."""

import functools
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule

import lerobot_rl as lr
from lerobot_rl.agents.bases import Base
from lerobot_rl.agents.residual.agent import ValueRange
from lerobot_rl.agents.values import Transitions
from lerobot_rl.cli.config.compose import compose
from lerobot_rl.collect import wire
from lerobot_rl.collect.ray.player import Player, play, portable
from lerobot_rl.errors import ConfigError, SchemaError
from lerobot_rl.runs.options import TrainOptions
from lerobot_rl.testing.envs import Reach, random_play
from lerobot_rl.training.checkpoints import Checkpoint

STATE = ("observation", "state")
SMALL = {"batch_size": 8, "eval": {"episodes": 1, "videos": 0}}
CLONES = {
    "bc": ("bc", {}),
    "chunks": ("bc", {"chunk": 3}),
    "flow": ("flow", {"chunk": 6, "play": 4, "history": 2, "relative": True}),
    "tasks": ("bc", {"tasks": ["other", "slide"]}),
}

pytestmark = pytest.mark.usefixtures("cli")


class Slide(gymnasium.Env):
    """A joint follows its target, in degrees. It earns 1 if it ends within 5 of the goal, which it observes too."""

    observation_space = gymnasium.spaces.Box(-200, 200, (3,))
    action_space = gymnasium.spaces.Box(-100, 100, (1,))

    def __init__(self, steps=11, taken_over=()):
        self.steps, self.taken_over = steps, taken_over

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal, self.time = 0.0, self.np_random.uniform(20, 60), 0
        return self.observe(), self.report(False, False)

    def step(self, action):
        helped = self.time in self.taken_over
        self.place, self.time = self.goal if helped else float(action[0]), self.time + 1
        success = self.time == self.steps and abs(self.place - self.goal) < 5
        return self.observe(), float(success), self.time == self.steps, False, self.report(success, helped)

    def observe(self):
        return np.array([self.place, self.goal, self.time / self.steps], np.float32)

    def report(self, success, helped):
        return {"is_success": success, "is_intervention": helped, "teleop_action": np.float32([self.goal])}


class Aided(Reach):
    """An operator takes every step, and does as the policy would."""

    def step(self, action):
        *outcome, info = super().step(action)
        return *outcome, info | {"is_intervention": True, "teleop_action": action}


class Biased(torch.nn.Module):
    """Glides to 8 degrees beyond the goal."""

    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def forward(self, state):
        return (state[..., 2:] + 1 / self.steps) * (state[..., 1:2] + 8)


def biased(steps):
    return TensorDictModule(Biased(steps), [STATE], ["action"])


def recorded(folder, env, policy, episodes, **options):
    replay = lr.ExperienceReplay(folder, capacity=10_000)
    list(lr.rollout(env, policy, episodes, seed=0, replay=replay, **options))
    return replay


def pair(kind, env, **settings):
    """A clone with random weights, and an untrained residual on it."""
    torch.manual_seed(0)
    name, own = CLONES[kind]
    demos = recorded("demos", env, None, 2, task="slide")
    clone = lr.make_agent(name, env, demos, hidden=[16], **own)
    return clone, lr.make_agent("residual", env, demos, init_from=clone, hidden=[16], **settings)


def actions(env, policy, episodes=3):
    return torch.cat([each["action"] for each in lr.rollout(env, policy.eval(), episodes, seed=5, task="slide")])


@pytest.mark.parametrize("hold", [1, 2])
@pytest.mark.parametrize("kind", CLONES)
def test_an_untrained_residual_is_its_clone_exactly_also_after_takeovers(kind, hold):
    env = lr.make_env(Slide, taken_over=(4, 5))
    clone, residual = pair(kind, env, hold=hold)
    assert torch.equal(actions(env, residual.policy), actions(env, clone.policy))


def test_each_of_a_batch_of_envs_has_its_own_chunks_and_corrections():
    _, residual = pair("flow", lr.make_env(Slide), hold=3)
    torch.nn.init.normal_(residual.policy.corrector.network[-1].weight, std=0.1)
    alone, together = (actions(lr.make_env(Slide, **n), residual.policy) for n in ({}, {"num_envs": 3}))
    torch.testing.assert_close(alone, together, atol=1e-2, rtol=0)


@pytest.mark.parametrize("kind", CLONES)
@pytest.mark.usefixtures("on_cpu")
def test_the_buffer_has_the_states_and_corrections_that_the_policy_had(kind, monkeypatch):
    env = lr.make_env(Slide, taken_over=(4, 5))
    _, residual = pair(kind, env, hold=1, bound=2.0, n_step=2)
    corrector, seen = residual.policy.corrector, []
    hook = corrector.register_forward_hook(lambda module, given, result: seen.append((given[0], result)))
    view = residual.view(replay := recorded("played", env, residual.policy, 1, task="slide"))
    hook.remove()
    states, corrections = map(torch.cat, zip(*seen, strict=True))
    batch = view.sample(200)
    monkeypatch.setattr(Base, "propose", lambda *arguments: pytest.fail("the clone ran"))
    steps, times = residual._base_columns().read(batch, "cpu"), batch["index"]
    assert len(times.unique()) == 11 and corrections.any() and STATE not in batch.keys(True)
    close = functools.partial(torch.testing.assert_close, atol=1e-3, rtol=1e-4)
    close(steps.states, states[times])
    close(steps.next_states[times < 9], states[times[times < 9] + 2])
    own = ~batch["intervention"][:, 0]
    close(corrector.in_bounds(steps.differences)[own], corrector.effective(states, corrections)[times[own]])
    close(steps.differences[~own], (replay[:]["action"] - states[:, -1:])[times[~own]])
    residual.update(view.sample(8))


def test_a_correction_is_held_and_bounded_and_the_critics_see_its_mean():
    env, clone = lr.make_env(Slide), biased(11)
    residual = lr.make_agent("residual", env, base=clone, hold=4, bound=3.0, noise=5.0)
    replay = recorded("played", env, residual.policy, 4)
    corrections = (replay[:]["action"] - clone(replay[:])["action"]).reshape(4, 11)
    assert corrections.abs().max() == pytest.approx(3, abs=1e-4)
    assert (corrections.diff().abs() > 1e-4).any(0).nonzero().flatten().tolist() == [3, 7]
    batch = residual.view(replay).sample(32)
    expected = [corrections[index // 11, index % 11 :][:4].mean() for index in batch["index"]]
    found = residual._base_columns().read(batch, "cpu").differences[:, 0]
    torch.testing.assert_close(found, torch.stack(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("steps", "hold"), [(20, 1), (600, 12)])
def test_the_hold_the_bound_and_the_discount_follow_the_demonstrations(steps, hold):
    env = lr.make_env(Slide, steps=steps)
    demos = recorded("demos", env, biased(steps), 1)
    residual = lr.make_agent("residual", env, demos, base=biased(steps))
    a_step = float(demos[:1]["action"])
    assert residual.policy.corrector.hold == hold
    assert float(residual.policy.corrector.bound) == pytest.approx(3 * hold * a_step, rel=0.05)
    batch = residual.view(demos).sample(512)
    assert batch["steps_to_next_obs"].max() == 3 * hold
    assert residual._step_discount() ** hold == pytest.approx(0.97)


@pytest.mark.slow
def test_practice_mends_a_biased_clone():
    env = lr.make_env(Slide, steps=3)
    demos = recorded("demos", env, clone := biased(3), 3)
    assert lr.eval_policy(env, clone, 20)["pc_success"] == 0
    agent = {"name": "residual", "bound": 15.0, "noise": 0.4, "hidden": [32, 32], "actor_after": 300, "lr": 2e-3}
    agent["ease_in"] = 300
    options = {"online_steps": 300, "offline_steps": 0, "replay_ratio": 3, "batch_size": 64}
    run = lr.train(agent, env, demos, init_from=clone, eval={"episodes": 20, "videos": 0}, **options)
    assert run.scores["pc_success"] >= 90


def test_an_operators_corrections_are_learned_without_any_reward():
    env, clone = lr.make_env(Slide, steps=3, taken_over=(0, 1, 2)), biased(3)
    replay = recorded("helped", env, clone, 5)
    torch.manual_seed(0)
    settings = {"bound": 60.0, "hidden": [32], "actor_after": 0, "actor_every": 1, "actor_lr": 1e-2, "imitation": 10.0}
    residual = lr.make_agent("residual", env, replay, base=clone, **settings)
    view = residual.view(replay, seed=0)
    for _ in range(100):
        residual.update(view.sample(16))
    steps = replay[:]
    before, after = (
        (policy(steps.clone())["action"] - steps["action"]).abs().mean() for policy in (clone, residual.policy.eval())
    )
    assert after < before / 4


@pytest.mark.usefixtures("on_cpu")
def test_the_steps_that_lead_to_a_takeover_are_credited_with_less():
    env = lr.make_env(Slide, taken_over=(0, 4, 5, 8))
    replay = recorded("helped", env, biased(11), 1)
    targets = []
    for cost in (0.0, 0.75):
        torch.manual_seed(0)
        residual = lr.make_agent("residual", env, replay, base=biased(11), n_step=2, takeover_cost=cost)
        batch = residual.view(replay, seed=0).sample(200)
        outcomes = Transitions.of(batch, residual._action_scale, 0.97)._replace(reward=torch.ones(200, 1))
        targets.append(residual._critic_loss(residual._base_columns().read(batch, "cpu"), outcomes)[2][:, 0])
    led_there = torch.isin(batch["index"], torch.tensor([2, 3, 6, 7]))
    assert len(batch["index"].unique()) == 11
    torch.testing.assert_close(targets[1], targets[0] * torch.where(led_there, 0.25, 1))


@pytest.mark.usefixtures("on_cpu")
def test_feature_noise_is_scaled_to_the_features_and_spares_the_clones_action():
    env = lr.make_env(Slide)
    replay = recorded("demos", env, biased(11), 2)
    residual = lr.make_agent("residual", env, replay, base=biased(11), feature_noise=0.5)
    corrector, seen = residual.policy.corrector, []
    residual._critic_loss = lambda steps, outcomes, loss=residual._critic_loss: (
        seen.append(steps) or loss(steps, outcomes)
    )
    batch = residual.view(replay, seed=0).sample(2000)
    torch.manual_seed(0)
    residual.update(batch)
    offsets = (seen[0].states - residual._base_columns().read(batch, "cpu").states) / corrector.normaliser.std
    assert offsets[:, : -corrector.size].std() == pytest.approx(0.5, rel=0.1)
    assert not offsets[:, -corrector.size :].any()


def test_the_pull_toward_the_clone_eases_to_its_setting():
    residual = lr.make_agent("residual", lr.make_env(Slide), base=biased(11), pull=0.5, actor_after=10, ease_in=100)
    pulls = []
    for residual.online_updates in (11, 60, 110, 5000):
        pulls.append(float(residual._regularisation()))
    assert pulls == [50, 1, 0.5, 0.5]


@pytest.mark.parametrize(
    ("reward", "discount", "expected"), [(2.0, 0.0, [0, 2]), (2.0, 0.9, [0, 9]), (-1.0, 0.9, [-9, 0])]
)
def test_values_are_clipped_only_to_what_the_rewards_rule_out(reward, discount, expected):
    values = ValueRange()
    for each in (reward, 0.0):
        values.widen(Transitions(None, torch.tensor([[each]]), torch.tensor([[discount]]), None, None))
    assert values(torch.tensor([-9.0, 9.0])).tolist() == expected


@pytest.fixture
def clone():
    demos = random_play("demos", lr.make_env(Reach, camera=True), 4)
    demos.close()
    env = {"id": "Reach-v0", "camera": True}
    return lr.train({"name": "bc", "chunk": 2}, env, "demos", offline_steps=3, resize=16, output_dir="clone", **SMALL)


TYPED = ("agent=residual", "init_from=clone", "agent.actor_after=2", "batch_size=8", "eval.episodes=1", "eval.videos=0")


@pytest.mark.usefixtures("on_cpu")
def test_a_run_without_trials_keeps_its_clone_frozen_and_resumes_exactly_without_its_folder(cli, clone):
    cli("train", *TYPED, "agent.trial_episodes=0", "offline_steps=4", "online_steps=18", "output_dir=whole")
    cli("train", *TYPED, "agent.trial_episodes=0", "offline_steps=4", "online_steps=9", "output_dir=halves")
    shutil.rmtree("clone")
    columns = set(Path("halves/replay/derived").iterdir())
    cli("train", "resume=true", "online_steps=18", "output_dir=halves")
    assert set(Path("halves/replay/derived").iterdir()) == columns
    whole, halves = lr.load_agent("whole"), lr.load_agent("halves")
    torch.testing.assert_close(whole.policy.state_dict(), halves.policy.state_dict())
    torch.testing.assert_close(whole.policy.base.policy.state_dict(), clone.agent.policy.state_dict(), atol=0, rtol=0)
    assert whole.online_updates == 18 and whole.policy.corrector.network[-1].weight.any()
    cli("eval", "checkpoint=halves", "eval.episodes=1", "eval.videos=0")


def test_a_clone_from_cameras_is_trained_again_with_its_encoder_and_eval_says_what_it_plays(cli, clone):
    rounds = ("agent.trial_episodes=2", "agent.retrain_steps=3", "offline_steps=0", "online_steps=45")
    assert "Plays:   the " in cli("train", *TYPED, *rounds, "output_dir=run")
    assert "Plays:   the " in cli("eval", "checkpoint=run", "eval.episodes=1", "eval.videos=0")
    agent = lr.load_agent("run")
    Checkpoint.load("run").resume(agent)
    before, after = (
        policy.module.perception.trunks.parameters() for policy in (clone.agent.policy, agent.policy.base.policy)
    )
    assert [torch.equal(*pair) for pair in zip(before, after, strict=True)].count(False) > 0


def test_a_clone_is_trained_again_on_demonstrations_that_are_a_resized_view(clone):
    agent = {"name": "residual", "actor_after": 2, "trial_episodes": 2, "retrain_steps": 2}
    demos = lr.load_dataset("demos").view(resize=16)
    options = SMALL | {"offline_steps": 0, "online_steps": 45}
    run = lr.train(agent, functools.partial(Aided, camera=True), demos, init_from=clone, **options)
    assert run.metrics[-1]["retrainings"] == 1


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize(("bound", "is_whole"), [(30.0, True), (1.0, False)])
def test_a_wide_correction_is_scored_as_the_whole_action_whatever_the_base_proposed(bound, is_whole):
    env = lr.make_env(Slide)
    first = lr.make_agent("residual", env, recorded("demos", env, biased(11), 4), base=biased(11), bound=bound)
    states = torch.tensor([[0.0, 40, 0, 10], [0, 40, 0, 10.5]])
    for agent in (first, lr.make_agent("residual", env, init_from=first)):
        q = agent._q(agent.critics, states, torch.tensor([[0.5], [0.0]]) / bound)
        assert torch.allclose(q[:, 0], q[:, 1], atol=1e-5) == is_whole


@pytest.mark.usefixtures("on_cpu")
def test_the_normalisation_follows_the_batches_only_until_a_correction_is_learned():
    corrector = lr.make_agent("residual", lr.make_env(Slide), base=biased(11), bound=0.004).policy.corrector
    states = torch.randn(64, 4) * torch.tensor([1, 300, 0, 0.002])
    for _ in range(4000):
        corrector.follow_statistics(states)
    assert corrector.normaliser(states).std(0).tolist() == pytest.approx([1, 1, 0, 1], abs=0.05)
    torch.nn.init.ones_(corrector.network[-1].weight)
    before = corrector(states)
    corrector.follow_statistics(100 * states)
    assert torch.equal(corrector(states), before)


def test_an_experiment_takes_from_the_clone_what_it_does_not_set(clone):
    improve = compose(TrainOptions, ["experiment=metaworld_improve", "init_from=clone"])
    assert (improve.agent.name, improve.env.name, improve.env.settings) == ("residual", "Reach-v0", {"camera": True})
    assert Path(improve.dataset.options.path).samefile("demos")
    other = compose(TrainOptions, ["experiment=metaworld_clone", "init_from=clone"])
    assert (other.env.name, other.dataset.name, other.dataset.options.path) == ("metaworld", "scripted", None)


def test_a_residual_is_trained_further_with_a_new_bound():
    env = lr.make_env(Slide)
    _, first = pair("chunks", env, hold=2)
    torch.nn.init.ones_(first.policy.corrector.network[-1].bias)
    same, narrower = (lr.make_agent("residual", env, init_from=first, **new) for new in ({}, {"bound": 0.5}))
    assert torch.equal(actions(env, same.policy), actions(env, first.policy))
    assert narrower.policy.corrector.bound == 0.5


def test_demonstrations_alone_leave_it_the_clone(clone):
    run = lr.train({"name": "residual", "actor_after": 0}, init_from=clone, offline_steps=6, **SMALL)
    assert not run.agent.policy.corrector.network[-1].weight.any()


@pytest.mark.slow
def test_it_drives_an_actor():
    env = lr.make_env("Pendulum-v1", max_episode_steps=5)
    random_play("demos", env, 2).close()
    clone = lr.train(
        "bc", {"id": "Pendulum-v1", "max_episode_steps": 5}, "demos", offline_steps=3, output_dir="clone", **SMALL
    )
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    options = f"agent.noise=0 fps=100 offline_steps=0 online_steps=20 output_dir=run link.port={port}".split()
    subprocess.run([Path(sys.executable).with_name("lerobot-rl"), "hil", *TYPED, *options], check=True, timeout=300)
    first = lr.load_dataset("run/replay").episodes()[0]
    torch.testing.assert_close(first["action"], clone.agent.policy(first.clone())["action"])
    assert lr.load_agent("run").online_updates == 20


def test_a_ray_workers_copy_plays_with_the_weights_that_it_is_sent(monkeypatch):
    monkeypatch.setenv("LP_NUM_THREADS", "0")  # or a Player would set it for the later tests
    open_env = functools.partial(lr.make_env, Slide)
    _, residual = pair("flow", open_env(), hold=2)
    player = Player(lambda: portable(open_env, residual.policy), cpus=1, gpus=0)
    before = wire.decode_episode(player.run(functools.partial(play, seed=1), None)).steps
    torch.nn.init.ones_(residual.policy.corrector.network[-1].bias)
    after = wire.decode_episode(player.run(functools.partial(play, seed=1), wire.encode_weights(residual.policy))).steps
    assert torch.equal(after["action"], next(lr.rollout(open_env(), residual.policy, seed=1))["action"])
    assert not torch.equal(after["action"], before["action"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"base": None}, "init_from=RUN"),
        ({"bound": [1, 2]}, "bound has 2 numbers, but there are 1"),
        ({"bound": 0}, "no action could be corrected"),
        ({"bound": "wide"}, "bound"),
        ({"hold": 0}, "hold"),
    ],
)
def test_impossible_settings_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        lr.make_agent("residual", lr.make_env(Slide), **{"base": biased(11)} | settings)


def test_it_says_what_it_needs_to_learn():
    env = lr.make_env(Slide)
    replay = recorded("played", env, None, 1)
    with pytest.raises(ConfigError, match=r"dataset\.path=DATA, or set agent\.bound"):
        lr.make_agent("residual", env, base=biased(11)).view(replay)
    residual = lr.make_agent("residual", env, replay, base=biased(11))
    with pytest.raises(SchemaError, match=r"agent\.view"):
        residual.update(replay.sample(4))
