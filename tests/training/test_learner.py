import csv
import json

import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.collect.local import LocalSource
from lerobot_rl.collect.source import stamp
from lerobot_rl.signals import StopRequest
from lerobot_rl.testing.envs import Reach, random_play
from lerobot_rl.training.checkpoints import Checkpoint
from lerobot_rl.training.learner import Learner
from lerobot_rl.training.metrics import MetricsLog
from lerobot_rl.training.options import Schedule

SETTINGS = {"hidden": [32, 32], "lr": 3e-3, "discount": 0.5, "tau": 0.1}


class Run:
    """A learner on `Reach` that notes each batch, and each policy that it publishes."""

    def __init__(self, folder, prior=False, evaluate=None, eval_every=None, **schedule):
        torch.manual_seed(0)
        env, self.stop, self.batches, self.published = lr.make_env(Reach), StopRequest(), [], []
        self.agent = lr.make_agent("sac", env, **SETTINGS)
        self.replay = lr.ExperienceReplay(folder / "replay", capacity=1000)
        source, update = LocalSource(env, 7, self.replay, self.stop), self.agent.update
        publish = source.publish
        source.publish = lambda policy, version: (self.published.append(version), publish(policy, version))
        self.agent.update = lambda batch: (self.batches.append((len(self.replay), batch)), update(batch))[1]
        self.learner = Learner(
            self.agent,
            Schedule(**({"batch_size": 64, "offline_steps": 0} | schedule)),
            MetricsLog(folder),
            folder,
            prior=random_play(folder / "prior", env, 5) if prior else None,
            replay=self.replay,
            source=source,
            evaluate=evaluate,
            eval_every=eval_every,
        )

    def __call__(self):
        return self.learner.run(self.stop)


def test_sac_learns_online_with_no_dataset(tmp_path):
    Run(tmp_path, online_steps=210, warmup_steps=60, replay_ratio=2)()
    assert lr.eval_policy(lr.make_env(Reach), lr.load_agent(tmp_path).policy, 20)["avg_sum_reward"] > -0.7
    rows = list(csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines()))
    assert (rows[-1]["step"], rows[-1]["env_steps"]) == ("300", "210")
    assert float(rows[-1]["episode_return"]) > float(rows[0]["episode_return"]) + 0.5


def test_updates_keep_to_the_replay_ratio_and_the_prior_share(tmp_path):
    run = Run(
        tmp_path, prior=True, offline_steps=4, online_steps=14, warmup_steps=6, replay_ratio=0.5, prior_share=0.25
    )
    run()
    assert [steps for steps, _ in run.batches] == [0, 0, 0, 0, 9, 12, 12, 15]
    assert all("member" not in batch for _, batch in run.batches[:4])
    assert all(batch["member"].bincount().tolist() == [16, 0, 48] for _, batch in run.batches[4:])
    assert run.published == [-1, -1, 4, 5, 7]
    assert [episode["policy_version"].unique().item() for episode in run.replay.episodes()] == run.published


def test_takeovers_share_the_demonstrations_part_of_a_batch(tmp_path):
    run = Run(tmp_path, prior=True, online_steps=18, batch_size=400)
    for episode in lr.rollout(lr.make_env(Reach), None, 5, seed=3):
        episode["intervention"][0] = True
        run.replay.extend(stamp(episode, 0))
    run()
    batch = run.batches[0][1]
    assert batch["member"].bincount().tolist() == [150, 50, 200]  # 15 prior steps, and 5 takeovers
    assert batch["intervention"][150:200].all()
    assert batch["demonstration"].tolist() == [True] * 200 + [False] * 200


@pytest.mark.parametrize("part", ["policy", "critics"])
def test_weights_that_are_not_finite_reach_no_checkpoint_and_no_source(tmp_path, part):
    run = Run(tmp_path, online_steps=30, checkpoint_every=6)
    update = run.agent.update

    def diverging(batch):
        metrics = update(batch)
        if len(run.batches) == 12:
            network = run.agent.policy if part == "policy" else run.agent._critics
            next(network.parameters()).data.fill_(torch.inf)
        return metrics

    run.agent.update = diverging
    with pytest.raises(lr.LeRobotRLError, match=f"'{part}.*stopped being finite by update 12.*step_00000006"):
        run()
    assert (Checkpoint.find(tmp_path).step, run.published) == (6, [0, 3, 6, 9])


def test_a_loss_that_is_not_finite_stops_the_next_episode(tmp_path):
    run = Run(tmp_path, online_steps=30)
    run.agent.update = lambda batch: {"loss": torch.tensor(torch.nan)}
    with pytest.raises(lr.LeRobotRLError, match="'loss' stopped being finite by update 3"):
        run()
    assert (len(run.replay), run.published) == (3, [0])


def test_the_best_and_the_latest_checkpoint_are_kept(tmp_path):
    scores, asked = {3: 10.0, 6: 90.0, 9: 20.0, 12: 50.0}, []

    def evaluate(checkpoint, last):
        asked.append((checkpoint.step, last))
        return {"pc_success": scores[checkpoint.step], "avg_sum_reward": 1.0}

    Run(tmp_path, online_steps=12, eval_every=3, evaluate=evaluate)()
    assert asked == [(3, False), (6, False), (9, False), (12, True)]
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["best", "step_00000012"]
    assert json.loads((tmp_path / "checkpoints/best/checkpoint.json").read_text())["scores"] == [90.0, 1.0]
    assert lr.load_agent(tmp_path / "checkpoints/best").state_dict()["updates"] == 6
    assert lr.load_agent(tmp_path).state_dict()["updates"] == 12
