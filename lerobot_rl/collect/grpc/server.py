"""The learner's end of the link."""

import contextlib
import dataclasses
import hmac
import logging
import queue
import secrets
import socket
import ssl
import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import grpc
import torch
from grpc import StatusCode

from lerobot_rl.collect.grpc import link_pb2 as messages
from lerobot_rl.collect.grpc import link_pb2_grpc as service
from lerobot_rl.collect.grpc import protocol
from lerobot_rl.collect.grpc.options import LinkOptions
from lerobot_rl.collect.progress import Progress
from lerobot_rl.collect.source import EpisodeSource, Write
from lerobot_rl.collect.wire import decode_episode, encode_weights
from lerobot_rl.errors import ConfigError, LeRobotRLError, LinkError, SchemaError
from lerobot_rl.replay.buffer import ExperienceReplay

log = logging.getLogger(__name__)

MAX_CALLS = 128  # at once; an actor makes two
_HEARTBEAT = 1.0  # seconds
_GONE = 10.0  # seconds of silence from an actor
_STALLED = 60.0  # seconds without a chunk of an upload


class _Snapshot(NamedTuple):
    learner_status: messages.LearnerStatus
    weights: bytes = b""


class LinkSource(EpisodeSource, service.LinkServicer):
    """gRPC's threads only receive and send. Episodes are written, and so acknowledged, when the learner polls.

    An actor uploads one episode at a time, so the learner holds at most one of each in memory.
    """

    def __init__(
        self, link: LinkOptions, description: dict[str, str], progress: Callable[[], Progress] | None = None
    ) -> None:
        link.check_guarded()
        self._link, self._description = link, description
        self._progress = progress
        self.replay: ExperienceReplay | None = None  # which numbers the episodes, and takes operators' corrections
        self._snapshot = _Snapshot(messages.LearnerStatus())
        self._changed = threading.Condition()  # guards `_snapshot` and `_actors`
        self._published_at = -link.publish_every
        self._actors: dict[str, tuple[float, messages.ActorStatus]] = {}
        self._uploads: dict[grpc.ServicerContext, float] = {}  # when each last made progress
        self._inbox: queue.SimpleQueue[tuple[messages.Label, bytes, Future[str]]] = queue.SimpleQueue()
        options = [
            *protocol.KEEPALIVE,
            ("grpc.http2.min_ping_interval_without_data_ms", 1000),
            ("grpc.so_reuseport", 0),
        ]
        self._server = grpc.server(ThreadPoolExecutor(MAX_CALLS), options=options, maximum_concurrent_rpcs=MAX_CALLS)
        service.add_LinkServicer_to_server(self, self._server)
        self.port = _listen(self._server, link)
        self._server.start()

    def wants_policy(self, idle: bool) -> bool:
        return time.monotonic() - self._published_at >= self._link.publish_every

    def publish(self, policy: torch.nn.Module | None, version: int) -> None:
        last = self._snapshot.learner_status
        self._published_at = time.monotonic()
        if policy is None:
            self._announce(messages.LearnerStatus(phase=messages.LearnerStatus.WARM_UP, version=version))
        elif (last.phase, last.version) != (messages.LearnerStatus.ACT, version):
            weights = encode_weights(policy)
            self._link.check_size(len(weights), "A policy")
            envelope = protocol.envelope_of(weights)
            self._announce(
                messages.LearnerStatus(phase=messages.LearnerStatus.ACT, version=version, weights=envelope), weights
            )

    def poll(self, write: Write, idle: bool) -> None:
        for context, progressed_at in list(self._uploads.items()):
            if time.monotonic() - progressed_at > _STALLED:
                context.cancel()
        for _ in range(self._inbox.qsize() or (1 if idle else 0)):
            try:
                label, payload, refusal = self._inbox.get(timeout=0.1)
            except queue.Empty:
                return
            try:
                write(decode_episode(payload), (label.sender, label.sequence))
                refusal.set_result("")
            except SchemaError as error:
                log.warning(
                    "An episode from %r was refused, and its actor keeps it aside: %s", label.sender[:80], error
                )
                refusal.set_result(str(error))

    def finish(self) -> bool:
        if self._snapshot.learner_status.phase != messages.LearnerStatus.FINISHED:
            self._announce(messages.LearnerStatus(phase=messages.LearnerStatus.FINISHED))
        return not self._statuses() and self._inbox.empty()

    def metrics(self) -> dict[str, float]:
        """Of several actors, the worst."""
        statuses = self._statuses()
        metrics: dict[str, float] = {"actors": len(statuses), "backlog": sum(status.backlog for status in statuses)}
        for name, worst in (("policy_hz", min), ("policy_slow_hz", min), ("weight_age", max), ("late_rate", max)):
            if values := [getattr(status, name) for status in statuses if status.HasField(name)]:
                metrics[name] = worst(values)
        return metrics

    def close(self) -> None:
        self._server.stop(grace=0.2).wait(5)

    def Sync(self, hello: messages.Hello, context: grpc.ServicerContext) -> Iterator[messages.Answer]:
        self._admit(context)
        if difference := protocol.first_disagreement(self._description, hello.description):
            _refuse(context, StatusCode.FAILED_PRECONDITION, f"{difference}. Give both the same experiment.")
        with self._changed:
            if hello.leaving:
                self._actors.pop(hello.actor, None)
                fresh = False
            else:
                self._actors[hello.actor] = time.monotonic(), hello.status
                fresh = self._changed.wait_for(
                    lambda: self._snapshot.learner_status.snapshot != hello.snapshot, _HEARTBEAT
                )
            learner_status, weights = self._snapshot
        answer = messages.Answer(learner_status=learner_status)
        if self._progress:
            progress = self._progress()
            answer.learner_status.progress.CopyFrom(messages.Progress(**dataclasses.asdict(progress)))
            answer.learner_status.updates_per_s = progress.updates_per_s
        if not fresh:
            answer.learner_status.ClearField("weights")
        yield answer
        yield from (messages.Answer(chunk=chunk) for chunk in protocol.chunks_of(weights if fresh else b""))

    def Upload(self, pieces: Iterator[messages.Piece], context: grpc.ServicerContext) -> messages.Receipt:
        self._admit(context)
        with contextlib.closing(self._watched(pieces, context)) as watched:
            label = next(watched, messages.Piece()).label
            if not label.HasField("episode"):
                _refuse(context, StatusCode.INVALID_ARGUMENT, "An upload must begin with its label.")
            try:
                self._link.check_size(label.episode.size, "An episode")
            except LinkError as error:
                _refuse(context, StatusCode.OUT_OF_RANGE, str(error))
            payload = protocol.join_chunks(label.episode, (piece.chunk for piece in watched))
        if payload is None:
            _refuse(context, StatusCode.DATA_LOSS, "An upload was unfinished or damaged: it fails its checksum.")
        refusal: Future[str] = Future()
        self._inbox.put((label, payload or b"", refusal))
        while not wait([refusal], 0.5).done:
            if not context.is_active():
                raise grpc.RpcError  # nobody is there to be answered
        if reason := refusal.result():
            context.abort(StatusCode.INVALID_ARGUMENT, reason[:1000])
        numbers = [] if self.replay is None else self.replay.store.find((label.sender, label.sequence))
        return messages.Receipt(episode=min(numbers, default=None))

    def Correct(self, correction: messages.Correction, context: grpc.ServicerContext) -> messages.Receipt:
        self._admit(context)
        try:
            is_found = self.replay is not None and _correct(self.replay.root, correction)
        except LeRobotRLError as error:
            _refuse(context, StatusCode.ABORTED, str(error)[:1000])
        if not is_found:
            context.abort(StatusCode.NOT_FOUND, "It has not arrived yet. Try again in a moment.")
        return messages.Receipt()

    def _watched(
        self, pieces: Iterator[messages.Piece], context: grpc.ServicerContext
    ) -> Generator[messages.Piece, None, None]:
        try:
            self._uploads[context] = time.monotonic()
            for piece in pieces:
                self._uploads[context] = time.monotonic()
                yield piece
        finally:
            del self._uploads[context]

    def _admit(self, context: grpc.ServicerContext) -> None:
        metadata = dict(context.invocation_metadata())
        if not hmac.compare_digest(metadata.get(protocol.TOKEN_KEY, b""), self._link.secret):
            _refuse(
                context, StatusCode.UNAUTHENTICATED, "The token is wrong. Give both ends the same $LEROBOT_RL_TOKEN."
            )
        theirs = metadata.get(protocol.VERSION_KEY, "missing")
        if theirs != protocol.VERSION:
            difference = f"The protocol's version is {theirs:.20} on the actor but {protocol.VERSION} on the learner."
            _refuse(context, StatusCode.FAILED_PRECONDITION, f"{difference} Upgrade the older one.")

    def _announce(self, learner_status: messages.LearnerStatus, weights: bytes = b"") -> None:
        learner_status.snapshot = secrets.randbits(64)
        with self._changed:
            self._snapshot = _Snapshot(learner_status, weights)
            self._changed.notify_all()

    def _statuses(self) -> list[messages.ActorStatus]:
        with self._changed:
            self._actors = {name: last for name, last in self._actors.items() if time.monotonic() - last[0] < _GONE}
            return [status for _, status in self._actors.values()]


def _correct(folder: Path, correction: messages.Correction) -> bool:
    """Through a buffer of its own, so that the learner's loop need not be waited for."""
    replay = ExperienceReplay(folder, read_only=True)
    numbers = replay.store.find((correction.sender, correction.sequence))
    if numbers:
        replay.edit(numbers, success=correction.success)
    return bool(numbers)


def _refuse(context: grpc.ServicerContext, code: StatusCode, reason: str) -> None:
    log.warning("Refused %s: %s", context.peer(), reason.encode("unicode_escape").decode())
    context.abort(code, reason)


def _listen(server: grpc.Server, link: LinkOptions) -> int:
    """gRPC says only that it failed, so the socket and the certificate are first tried with calls that say why."""
    if bool(link.certificate) != bool(link.key):
        raise ConfigError("For TLS, a learner needs both link.certificate and link.key.")
    try:
        socket.create_server(
            (link.host, link.port), family=socket.AF_INET6 if ":" in link.host else socket.AF_INET
        ).close()
        if not (link.certificate and link.key):
            return server.add_insecure_port(link.address)
        pair = protocol.read_pem(link.key), protocol.read_pem(link.certificate)
        certificate, key = (Path(path).expanduser() for path in (link.certificate, link.key))
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
        return server.add_secure_port(link.address, grpc.ssl_server_credentials([pair]))
    except ssl.SSLError as error:
        raise ConfigError(f"{link.key} is not the unencrypted key of {link.certificate}: {error}") from error
    except (OSError, RuntimeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise LinkError(f"Cannot listen on {link.address}: {reason}. Choose another link.port or link.host.") from error
