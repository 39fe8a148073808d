"""Many processes that write to one buffer."""

import concurrent.futures
import itertools
import multiprocessing
import pickle

import numpy as np
import pytest
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl.collectors import MultiSyncCollector
from torchrl.envs import GymEnv
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate

import lerobot_rl as lr
from lerobot_rl.store import autosave
from lerobot_rl.testing.crashes import kill_after, length_of, processes, start_writer
from lerobot_rl.testing.episodes import WIDE, assert_untorn, make_episode


def tags_of(replay):
    return [int(episode["observation", "state"][0, 0]) for episode in replay.episodes()]


def write(client, tags, width=7):
    for tag in tags:
        episode = make_episode(tag, length_of(tag), width=width)
        if tag % 2:
            client.extend(episode, task=f"task {tag}")
        else:
            for step in episode:
                client.add(step, task=f"task {tag}")
    client.extend(make_episode(999, 3, width=width), origin=("all send this", 0))


def test_every_episode_of_every_client_is_stored_once(tmp_path):
    replay = lr.ExperienceReplay(tmp_path, 10_000)
    client, fork = replay.client(), multiprocessing.get_context("fork")
    writers = [
        context.Process(target=write, args=(client, range(first, 60, 5)))
        for first, context in enumerate([processes, fork])
    ]
    for writer in writers:
        writer.start()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        handles = [replay, client, pickle.loads(pickle.dumps(client))]
        list(pool.map(write, handles, [range(first, 60, 5) for first in (2, 3, 4)]))
    for writer in writers:
        writer.join()
    assert sorted(tags_of(replay)) == [*range(60), 999] and replay.verify() == []
    for tag, episode in zip(tags_of(replay), replay.episodes(), strict=True):
        assert_untorn(episode)
        assert tag == 999 or (len(episode), episode["task"]) == (length_of(tag), f"task {tag}")


def write_for_ever(folder, report, client, first):
    autosave.PERIOD = 0
    for tag in itertools.count(first):
        write(client, [tag], WIDE)
        report.send(tag)


@pytest.mark.parametrize("capacity", [80, 100_000])
def test_killed_clients_lose_nothing_that_was_acknowledged_and_hold_up_nobody(tmp_path, capacity):
    replay, random, acknowledged = lr.ExperienceReplay(tmp_path, capacity, frames="jpeg"), np.random.default_rng(0), []
    running = [start_writer(tmp_path, replay.client(), first, target=write_for_ever) for first in (1000, 2000, 3000)]
    for writer in running:
        assert_untorn(replay.sample(20))
        acknowledged += kill_after(random.uniform(0, 0.1), *writer)
        replay.flush()  # keeps the dead one's unfinished episode, and leaves those of the living alone
    tags = tags_of(replay)
    assert len(set(tags)) == len(tags) and replay.verify() == [] and not list(tmp_path.glob("unfinished/*"))
    assert_untorn(replay[:])
    if capacity > 80:
        lengths = dict(zip(tags, map(len, replay.episodes()), strict=True))
        assert [lengths[tag] for tag in acknowledged] == list(map(length_of, acknowledged))


def leave_unfinished(client):
    client.extend(make_episode(1, 5)[:3], task="lift")


def test_a_client_that_ends_keeps_its_unfinished_episode(tmp_path):
    replay = lr.ExperienceReplay(tmp_path, 100)
    (writer := processes.Process(target=leave_unfinished, args=(replay.client(),))).start()
    writer.join()
    (episode,) = replay.episodes()
    assert (len(episode), episode["task"], episode["next", "truncated"][-1]) == (3, "lift", True)


def test_a_client_hears_of_its_own_errors_and_outlasts_its_writer(tmp_path, saving_every_step):
    replay, episode = lr.ExperienceReplay(tmp_path, 100), make_episode(1, 5)
    client = replay.client()
    assert client.extend(make_episode(0, 2)).tolist() == [0, 1]
    with pytest.raises(lr.LeRobotRLError, match="observation.image"):
        client.extend(make_episode(1, 2, width=8))
    for step in episode[:4]:
        client.add(step)
    replay.close()
    with pytest.raises(lr.LeRobotRLError, match="has no writer for this client"):
        client.add(episode[4])
    replay = lr.ExperienceReplay(tmp_path, 100)
    assert replay.num_episodes == 1  # the client's journal is not taken for an abandoned one
    client.add(episode[4])
    assert list(map(len, replay.episodes())) == [2, 5]
    with pytest.raises(lr.LeRobotRLError, match="view"):
        replay.view().client()


def test_a_warm_up_that_ends_before_the_first_episode_is_told_what_to_do():
    replay, episode = lr.ExperienceReplay(None, 100), make_episode(0, 30)
    replay.extend(episode[:10])
    with pytest.raises(lr.LeRobotRLError, match=r"10 steps are waiting.*replay.flush\(\)"):
        replay.sample(4)
    replay.flush()
    assert len(replay.sample(4)) == 4
    replay.extend(episode[10:])
    assert torch.equal(replay["action"], episode["action"])


def pendulum():
    return GymEnv("Pendulum-v1", max_episode_steps=20)


@pytest.mark.slow
def test_stock_sac_trains_with_a_multi_process_collector_that_is_given_the_buffer(tmp_path):
    replay = lr.ExperienceReplay(tmp_path, 10_000, batch_size=32)
    network = torch.nn.Sequential(MLP(3, 2, num_cells=[16]), NormalParamExtractor())
    module = TensorDictModule(network, ["observation"], ["loc", "scale"])
    actor = ProbabilisticActor(module, ["loc", "scale"], spec=pendulum().action_spec, distribution_class=TanhNormal)
    loss = SACLoss(actor, ValueOperator(MLP(4, 1, num_cells=[16]), ["observation", "action"]))
    updater, optimiser = SoftUpdate(loss, tau=0.01), torch.optim.Adam(loss.parameters())
    replay.extend(earlier := pendulum().rollout(20))
    before = network[0][0].weight.clone()
    collector = MultiSyncCollector([pendulum] * 2, actor, frames_per_batch=30, total_frames=300, replay_buffer=replay)
    for _ in collector:
        losses = loss(replay.sample())
        optimiser.zero_grad()
        (losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_alpha"]).backward()
        optimiser.step()
        updater.step()
        collector.update_policy_weights_()
    collector.shutdown()
    episodes = list(replay.episodes())
    assert torch.equal(episodes[0]["action"], earlier["action"]) and replay.verify() == []
    assert len(replay) == 320
    assert sum(len(episode) != 20 for episode in episodes) <= 2  # each worker's last
    assert not torch.equal(network[0][0].weight, before)
