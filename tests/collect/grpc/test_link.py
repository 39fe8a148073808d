"""Both ends over real loopback sockets, in one process."""

import contextlib
import dataclasses
import shutil
import socket
import subprocess
import sys
import threading

import grpc
import pytest
import torch
from google.protobuf import descriptor_pb2

import lerobot_rl as lr
from lerobot_rl.collect.grpc import link_pb2 as messages
from lerobot_rl.collect.grpc import link_pb2_grpc as service
from lerobot_rl.collect.grpc import protocol, server
from lerobot_rl.collect.grpc.actor import Actor
from lerobot_rl.collect.grpc.client import LearnerClient
from lerobot_rl.collect.grpc.options import LinkOptions
from lerobot_rl.collect.grpc.protocol import describe
from lerobot_rl.collect.grpc.staging import EpisodeStaging
from lerobot_rl.collect.grpc.upload_queue import UploadQueue
from lerobot_rl.collect.wire import decode_episode, encode_episode, encode_weights, load_weights
from lerobot_rl.signals import StopRequest
from lerobot_rl.testing.envs import Reach, random_play
from lerobot_rl.testing.episodes import assert_same, assert_untorn, make_episode
from lerobot_rl.testing.network_faults import Relay
from lerobot_rl.testing.waiting import until
from tests.paths import FIXTURES, ROOT

DESCRIPTION = {"action": "float32 [2]", protocol._DATA_SPEC: "{}"}
METADATA = (protocol.VERSION_KEY, protocol.VERSION), (protocol.TOKEN_KEY, b"")


class Ends:
    """A learner's end that a thread polls into a buffer, and any number of actors' ends."""

    def __init__(self, folder, stack, description=None, **link):
        self.folder = folder
        self.stack = stack
        self.description = description or DESCRIPTION
        self.source = stack.enter_context(
            contextlib.closing(server.LinkSource(LinkOptions(port=0, **link), self.description))
        )
        self.link = LinkOptions(port=self.source.port, **link)
        self.replay, done = lr.ExperienceReplay(folder / "replay", capacity=10_000), threading.Event()

        def poll():
            while not done.is_set():
                self.source.poll(lambda *arguments: self.write(*arguments), True)

        thread = threading.Thread(target=poll)
        thread.start()
        stack.callback(thread.join)
        stack.callback(done.set)

    def write(self, payload, origin):
        payload.write_to(self.replay, origin)

    def connect(self, *episodes, name="spool", description=None, **link):
        upload_queue = UploadQueue(self.folder / name)
        for episode in episodes:
            upload_queue.put(episode if isinstance(episode, bytes) else encode_episode(episode))
        link = dataclasses.replace(self.link, **link)
        connection = LearnerClient(link, description or self.description, upload_queue, messages.ActorStatus)
        self.stack.callback(connection.close, 0)
        return connection, upload_queue

    def still_works(self):
        before = self.replay.num_episodes
        _, upload_queue = self.connect(make_episode(9, 2), name="afterwards")
        until(lambda: not upload_queue)
        return self.replay.num_episodes == before + 1


@pytest.fixture
def ends(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda **options: Ends(tmp_path, stack, **options)


def test_the_generated_code_is_that_of_the_proto_file(tmp_path):
    compiler = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"--descriptor_set_out={tmp_path / 'set'}"]
    subprocess.run([*compiler, "lerobot_rl/collect/grpc/link.proto"], cwd=ROOT, check=True)
    (fresh,) = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    for message in fresh.message_type:
        for field in [*message.field, *(field for nested in message.nested_type for field in nested.field)]:
            field.ClearField("json_name")
    assert fresh == descriptor_pb2.FileDescriptorProto.FromString(messages.DESCRIPTOR.serialized_pb)


def test_an_episode_travels_whole_with_each_observation_once():
    episode = make_episode(1, 200, takeover=[3])
    assert_same(decode_episode(payload := encode_episode(episode)).steps, episode)
    assert len(payload) < 0.6 * episode.bytes()
    episode["next", "observation", "image"][5] = 0
    assert_same(decode_episode(encode_episode(episode)).steps, episode)


def test_an_episode_larger_than_a_grpc_message_is_stored_once_however_often_it_is_sent(ends, tmp_path):
    ends, episode = ends(), make_episode(1, 3).set("large", torch.rand(3, 500_000))
    UploadQueue(tmp_path / "spool").put(encode_episode(episode))
    shutil.copytree(tmp_path / "spool", tmp_path / "as if the receipt was lost")
    for name in ("spool", "as if the receipt was lost"):
        upload_queue = ends.connect(name=name)[1]
        until(lambda upload_queue=upload_queue: not upload_queue)
    (stored,) = ends.replay.episodes()
    assert_same(stored, episode)


def test_an_episode_is_acknowledged_only_once_it_is_written(ends):
    ends, arrived, proceed = ends(), threading.Event(), threading.Event()
    ends.write = lambda *arguments: (arrived.set(), proceed.wait(60), Ends.write(ends, *arguments))
    _, upload_queue = ends.connect(make_episode(1, 3))
    assert arrived.wait(60) and len(upload_queue) == len(list(upload_queue.folder.glob("*.safetensors"))) == 1
    proceed.set()
    until(lambda: not upload_queue)


def test_unfit_episodes_are_set_aside_and_block_nothing(ends, tmp_path, caplog):
    ends, broken = ends(max_mb=0.1), make_episode(2, 3)
    broken["action"][1] = torch.nan
    UploadQueue(tmp_path / "spool").put(encode_episode(make_episode(0, 3)))
    next((tmp_path / "spool").glob("*.safetensors")).write_bytes(b"bit rot")
    _, upload_queue = ends.connect(make_episode(1, 3), broken, b"garbage", make_episode(3, 2000), make_episode(4, 3))
    until(lambda: not upload_queue)
    assert [int(episode["observation", "state"][0, 0]) for episode in ends.replay.episodes()] == [1, 4]
    reasons = [path.read_text() for path in sorted((upload_queue.folder / "refused").glob("*.txt"))]
    expected = ["damaged on this disk", "'action' is not finite at step 1", "not an episode", "over link.max_mb"]
    assert all(words in reason for words, reason in zip(expected, reasons, strict=True))
    assert (len(list((upload_queue.folder / "refused").glob("*.safetensors"))), caplog.text.count("set aside")) == (
        4,
        4,
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"token": "wrong"}, "token is wrong"),
        ({"token": None}, "token is wrong"),
        (
            {"description": DESCRIPTION | {"action": "float32 [3]"}},
            r"action is float32 \[3\] on the actor but float32 \[2\] on the",
        ),
    ],
)
def test_a_wrong_actor_is_refused_and_keeps_its_episodes(ends, options, message):
    ends = ends(token="sésame")
    connection, upload_queue = ends.connect(make_episode(1, 3), **options)
    until(lambda: connection.error)
    with pytest.raises(lr.LeRobotRLError, match=message):
        raise connection.error
    assert len(upload_queue) == 1 and ends.still_works()


def test_the_handshake_tells_policies_apart():
    ours, wider, other = (
        describe(lr.make_agent(name, lr.make_env(Reach), hidden=[size]))
        for name, size in (("sac", 8), ("sac", 9), ("iql", 8))
    )
    assert "is [9, 1] on the actor but [8, 1]" in protocol.first_disagreement(ours, wider)
    assert "the agent is iql on the actor but sac" in protocol.first_disagreement(ours, other)


def test_malformed_calls_get_a_reason_and_the_learner_carries_on(ends, monkeypatch):
    ends, payload, release = ends(), encode_episode(make_episode(1, 3)), threading.Event()
    label = messages.Piece(label=messages.Label(sender="a", episode=protocol.envelope_of(payload)))

    def stalling():
        yield label
        monkeypatch.setattr(server, "_STALLED", 0)
        release.wait(60)

    cases = [
        ([label], ((protocol.VERSION_KEY, "3"),), "version is 3 on the actor but 2"),
        ([], METADATA, "begin with its label"),
        ([messages.Piece(chunk=payload)], METADATA, "begin with its label"),
        ([label, messages.Piece(chunk=payload[:-1])], METADATA, "unfinished or damaged"),
        ([label, messages.Piece(chunk=payload[::-1])], METADATA, "unfinished or damaged"),
        ([label, *[messages.Piece(chunk=payload)] * 2], METADATA, "unfinished or damaged"),
        ([messages.Piece(label={"episode": {"size": 2**60}})], METADATA, "over link.max_mb"),
        (stalling(), METADATA, "CANCELLED"),
    ]
    with grpc.insecure_channel(ends.link.address, [("grpc.enable_http_proxy", 0)]) as channel:
        with pytest.raises(grpc.RpcError, match="deserializing"):
            channel.stream_unary("/lerobot_rl.Link/Upload")(iter([b"\xff" * 9]), metadata=METADATA)
        for pieces, metadata, message in cases:
            with pytest.raises(grpc.RpcError, match=message):
                service.LinkStub(channel).Upload(iter(pieces), metadata=metadata, timeout=60)
    release.set()
    monkeypatch.undo()
    with socket.create_connection(("127.0.0.1", ends.link.port)) as raw:
        raw.sendall(b"GET / HTTP/1.1\r\n\r\n")
    assert not len(ends.replay) and ends.still_works()


def test_a_port_in_use_and_an_open_address_without_a_token_are_refused(ends):
    ends = ends()
    with pytest.raises(lr.LeRobotRLError, match="Address already in use"):
        server.LinkSource(ends.link, {})
    with pytest.raises(lr.LeRobotRLError, match="LEROBOT_RL_TOKEN"):
        LinkOptions(host="0.0.0.0").check_guarded()
    assert ends.still_works()


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
@pytest.mark.parametrize(("kind", "host"), [("IP", "127.0.0.1"), ("DNS", "localhost")])
def test_tls(ends, tmp_path, caplog, kind, host):
    for name in ("ours", "other"):
        request = ["-newkey", "rsa:2048", "-nodes", "-subj", "/CN=learner", "-addext", f"subjectAltName={kind}:{host}"]
        files = ["-keyout", tmp_path / f"{name}.key", "-out", tmp_path / f"{name}.pem"]
        subprocess.run(["openssl", "req", "-x509", *request, *files], check=True, capture_output=True)
    with pytest.raises(lr.LeRobotRLError, match="not the unencrypted key"):
        ends(certificate=str(tmp_path / "ours.pem"), key=str(tmp_path / "other.key"))
    ends = ends(host=host, certificate=str(tmp_path / "ours.pem"), key=str(tmp_path / "ours.key"))
    _, upload_queue = ends.connect(make_episode(1, 3), certificate=str(tmp_path / "other.pem"))
    until(lambda: "CERTIFICATE_VERIFY_FAILED" in caplog.text)
    assert ends.still_works() and len(upload_queue) == 1


def test_a_100_mb_model_gets_through(ends):
    ends, sent, received = ends(), torch.nn.Linear(5000, 5000), torch.nn.Linear(5000, 5000)
    ends.source.publish(sent, 7)
    connection, _ = ends.connect()
    until(lambda: connection.weights)
    load_weights(received, connection.weights.payload)
    assert torch.equal(received.weight, sent.weight) and connection.weights.version == 7


def test_the_newest_weights_win_and_a_stuck_actor_holds_up_nobody(ends):
    ends, network = ends(), torch.nn.Linear(300, 300)
    relay = ends.stack.enter_context(contextlib.closing(Relay(ends.link.port)))
    (slow, _), (quick, _) = ends.connect(name="slow", port=relay.port), ends.connect()
    assert slow.connected.wait(60)
    relay.pause = 3600
    for version in range(1, 6):
        ends.source.publish(network, version)
        until(lambda version=version: quick.weights and quick.weights.version == version)
    assert slow.weights is None
    relay.pause = 0
    relay.cut()
    relay.is_cut = False
    until(lambda: slow.weights)
    assert slow.weights.version == 5


@pytest.mark.parametrize("name", ["sac", "iql", "tdmpc2"])
def test_weights_bring_their_normalisation_and_bounds(name, tmp_path):
    replay = random_play(tmp_path, lr.make_env(Reach), 5)
    learner, actor = (
        lr.make_agent(name, dataset=replay, hidden=[8]),
        lr.make_agent(name, lr.make_env(Reach), hidden=[8]),
    )
    load_weights(actor.policy, encode_weights(learner.policy))
    actions = []
    for agent in (learner, actor):
        torch.manual_seed(0)
        actions.append(agent.policy(replay[:2])["action"])
    assert torch.equal(*actions)
    next(learner.policy.parameters()).data.fill_(torch.nan)
    with pytest.raises(lr.LeRobotRLError, match="not finite"):
        load_weights(actor.policy, encode_weights(learner.policy))


class Acting:
    """An actor on `Reach`, on a thread."""

    def __init__(self, ends, fps=None, **link):
        env = lr.make_env(Reach, fps=500)
        self.upload_queue, self.stop, self.error = UploadQueue(ends.folder / "spool"), StopRequest(), None
        link = dataclasses.replace(ends.link, **link)
        self.actor = Actor(env, lr.make_agent("sac", env, hidden=[8]).policy, self.upload_queue, link, fps=fps)
        self.thread = threading.Thread(target=self.run, args=[ends.description])
        self.thread.start()
        ends.stack.callback(self.thread.join)
        ends.stack.callback(self.stop.set)

    def run(self, description):
        try:
            self.actor.run(description, self.stop)
        except Exception as error:
            self.error = error


def constant_policy(action):
    policy = lr.make_agent("sac", lr.make_env(Reach), hidden=[8]).policy
    policy.module.actions.low.fill_(action), policy.module.actions.high.fill_(action)
    return policy


def test_an_actor_waits_warms_up_swaps_weights_between_episodes_and_finishes(ends, caplog):
    ends = ends()
    acting = Acting(ends, fps=1e9)
    until(lambda: ends.source.metrics()["actors"])
    assert not acting.actor.episodes
    for version in (-1, 1, 2):
        ends.source.publish(constant_policy(version) if version > 0 else None, version)
        until(lambda version=version: len(ends.replay) and ends.replay.episodes()[-1]["policy_version"][0] == version)
    until(lambda: {"policy_hz", "policy_slow_hz", "weight_age", "late_rate"} <= ends.source.metrics().keys())
    until(ends.source.finish)
    acting.thread.join()
    assert (acting.error, len(acting.upload_queue), ends.replay.num_episodes) == (None, 0, acting.actor.episodes)
    assert all(len(episode["policy_version"].unique()) == 1 for episode in ends.replay.episodes())
    trained = ends.replay.view(lambda episode: episode["policy_version"] > 0)[:]
    assert torch.equal(trained["action"], trained["policy_version"].float())
    assert "below the control rate" in caplog.text


def test_without_a_link_an_actor_plays_on_until_its_spool_is_full(ends):
    ends = ends()
    ends.source.publish(None, -1)
    relay = ends.stack.enter_context(contextlib.closing(Relay(ends.link.port)))
    acting = Acting(ends, port=relay.port, spool_mb=0.05)
    until(lambda: len(ends.replay))
    relay.cut()
    acting.thread.join(120)
    assert "which is its cap" in str(acting.error)
    _, upload_queue = ends.connect()
    until(lambda: not upload_queue)
    assert ends.replay.num_episodes == acting.actor.episodes > 40


def test_a_dead_thread_ends_the_actor_with_its_error(ends, monkeypatch):
    ends = ends()
    ends.source.publish(None, -1)
    monkeypatch.setattr(UploadQueue, "remove", lambda *arguments: 1 / 0)
    acting = Acting(ends)
    acting.thread.join(120)
    assert isinstance(acting.error, ZeroDivisionError)


def test_spool_format_version_3_opens_whole(ends, tmp_path):
    shutil.copytree(FIXTURES / "spool_v3", tmp_path / "spool")
    ends = ends()
    _, upload_queue = ends.connect()
    until(lambda: not upload_queue)
    assert (len(ends.replay), ends.replay.tasks) == (4, ["Stack the cubes"])
    assert_untorn(ends.replay[:])


def test_spool_format_version_2_opens_whole(ends, tmp_path):
    """One episode with JPEG frames that was waiting, and one that a kill had left unfinished."""
    shutil.copytree(FIXTURES / "spool_v2", tmp_path / "spool")
    EpisodeStaging(UploadQueue(tmp_path / "spool"), None).close()
    ends = ends()
    _, upload_queue = ends.connect()
    until(lambda: not upload_queue)
    assert [len(episode) for episode in ends.replay.episodes()] == [2, 1]
    assert_untorn(ends.replay[:])


def test_spool_format_version_1_opens_whole(ends, tmp_path):
    shutil.copytree(FIXTURES / "spool_v1", tmp_path / "spool")
    ends = ends()
    _, upload_queue = ends.connect()
    until(lambda: not upload_queue)
    assert_same(ends.replay.episodes()[0], make_episode(3, 4, takeover=[1]))
    (tmp_path / "spool/spool.json").write_text('{"format": "lerobot_rl spool", "version": 99}')
    with pytest.raises(lr.LeRobotRLError, match="Upgrade"):
        UploadQueue(tmp_path / "spool")
