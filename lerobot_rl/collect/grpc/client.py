"""The actor's end of the link: two threads, so that the control loop never waits for the network."""

import contextlib
import dataclasses
import itertools
import logging
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import grpc
from grpc import StatusCode

from lerobot_rl.collect.grpc import link_pb2 as messages
from lerobot_rl.collect.grpc import link_pb2_grpc as service
from lerobot_rl.collect.grpc import protocol
from lerobot_rl.collect.grpc.options import LinkOptions
from lerobot_rl.collect.grpc.upload_queue import UploadQueue
from lerobot_rl.collect.progress import Activity, Progress
from lerobot_rl.errors import LinkError
from lerobot_rl.spec.episode import EpisodeOrigin

log = logging.getLogger(__name__)

_HOPELESS = (StatusCode.UNAUTHENTICATED, StatusCode.FAILED_PRECONDITION, StatusCode.UNIMPLEMENTED)
_UNFIT = (StatusCode.INVALID_ARGUMENT, StatusCode.OUT_OF_RANGE)
_START_SECONDS, _CORRECTION_SECONDS = 60.0, 10.0
_LOOK_EVERY = 0.5  # seconds, after leaving
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 3.0  # seconds between attempts


class Weights(NamedTuple):
    payload: bytes
    version: int
    arrived_at: float


class LearnerClient:
    """Empties an upload queue into the learner, and keeps its latest `learner_status` and `weights`.

    It reconnects by itself.
    If either thread meets something that trying again cannot mend, it leaves that in `error`.

    Attributes:
        numbers: By origin, each sent episode's in the learner's buffer. None if the learner refused it, or did not say.
    """

    def __init__(
        self,
        link: LinkOptions,
        description: dict[str, str],
        upload_queue: UploadQueue,
        status: Callable[[], messages.ActorStatus],
        *,
        quiet: bool = False,
    ) -> None:
        """If `quiet`, the learner is given a minute to start before the lack of a link is reported."""
        link.check_guarded()
        self._link, self._description, self._upload_queue, self._status = link, description, upload_queue, status
        self.learner_status = messages.LearnerStatus()
        self.weights: Weights | None = None
        self.numbers: dict[EpisodeOrigin, int | None] = {}
        self._next_number = 0  # as far as receipts tell
        self.error: BaseException | None = None
        self.connected = threading.Event()  # the last handshake passed
        self._has_connected = False
        self._closing, self._complained = threading.Event(), False
        self._quiet_until = time.monotonic() + (_START_SECONDS if quiet else 0)
        self._metadata = (protocol.VERSION_KEY, protocol.VERSION), (protocol.TOKEN_KEY, link.secret)
        self._channel = _open_channel(link)
        self._learner = service.LinkStub(self._channel)
        self._threads = [
            threading.Thread(target=self._keep_at, args=[job], daemon=True) for job in (self._sync, self._upload)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def state(self) -> str:
        """One of "connecting", "connected", "lost" and "closed". Only a link that there has been can be lost."""
        if self._closing.is_set():
            return "closed"
        if self.connected.is_set():
            return "connected"
        return "lost" if self._has_connected else "connecting"

    @property
    def is_finished(self) -> bool:
        """Whether the learner has all the steps that it wants."""
        return self.learner_status.phase == messages.LearnerStatus.FINISHED

    @property
    def progress(self) -> Progress | None:
        """None while the learner is not heard, and from one that is too old to tell."""
        status = self.learner_status
        if self.state == "lost" or not status.HasField("progress"):
            return None
        return Progress(**{field.name: getattr(status.progress, field.name) for field in dataclasses.fields(Progress)})

    @property
    def next_number(self) -> int | None:
        """The one that the next episode to arrive gets, from whichever actor."""
        status = self.learner_status
        if not status.HasField("progress") or status.progress.activity == Activity.PREPARING:
            return None
        return max(status.progress.episodes, self._next_number)

    def correct(self, origin: EpisodeOrigin, success: bool) -> None:
        """Change the success of an episode that the learner has. This waits, so it is not for the control loop."""
        correction = messages.Correction(sender=str(origin[0]), sequence=origin[1], success=success)
        try:
            self._learner.Correct(correction, timeout=_CORRECTION_SECONDS, metadata=self._metadata)
        except grpc.RpcError as error:
            reason = "There is no link." if error.code() == StatusCode.UNAVAILABLE else error.details()
            raise LinkError(f"The learner has not corrected that episode. {reason}") from error
        except ValueError as error:  # from a closed channel
            raise LinkError("The link has closed. Correct that episode with `lerobot-rl view`.") from error

    def close(self, patience: float) -> None:
        """Go on sending for up to `patience` seconds. The rest stay in the upload queue."""
        deadline = time.monotonic() + patience
        try:
            while self._upload_queue and self.connected.is_set() and not self.error and time.monotonic() < deadline:
                time.sleep(0.02)
        finally:
            self._closing.set()
            with contextlib.suppress(grpc.RpcError):
                list(self._learner.Sync(self._hello(leaving=True), timeout=1, metadata=self._metadata))
            self._channel.close()
            for thread in self._threads:
                thread.join()

    def follow(self, is_done: Callable[[], bool]) -> None:
        """After `close`, keep `progress` up to date until `is_done()`. The learner does not wait for such an actor."""
        with _open_channel(self._link) as channel:
            learner = service.LinkStub(channel)
            while not is_done():
                with contextlib.suppress(grpc.RpcError):
                    for answer in learner.Sync(self._hello(leaving=True), timeout=1, metadata=self._metadata):
                        self.learner_status = answer.learner_status
                time.sleep(_LOOK_EVERY)

    def _keep_at(self, job: Callable[[], None]) -> None:
        pause = 0.0
        try:
            while not self._closing.wait(pause):
                try:
                    job()
                    pause = 0.0
                except grpc.RpcError as error:
                    if error.code() in _HOPELESS:
                        raise LinkError(f"{self._link.address} refused this actor: {error.details()}") from error
                    self._lost(error.details())
                    pause = min(max(2 * pause, _FIRST_PAUSE), _LONGEST_PAUSE)
        except BaseException as error:
            if not self._closing.is_set():
                self.error = error

    def _lost(self, reason: str) -> None:
        self.connected.clear()
        if not (self._complained or self._closing.is_set() or time.monotonic() < self._quiet_until):
            self._complained = True
            lack = "No link to %s; trying until there is." if self._has_connected else "Still connecting to %s."
            log.warning(f"{lack} %s", self._link.address, reason)

    def _hello(self, leaving: bool = False) -> messages.Hello:
        return messages.Hello(
            actor=self._upload_queue.sender,
            description=self._description,
            snapshot=self.learner_status.snapshot,
            status=self._status(),
            leaving=leaving,
        )

    def _sync(self) -> None:
        answers = self._learner.Sync(self._hello(), metadata=self._metadata)
        learner_status = next(answers, messages.Answer()).learner_status
        self.connected.set()
        self._has_connected = True
        self._complained, self._quiet_until = False, 0.0
        if learner_status.HasField("weights"):
            self._link.check_size(learner_status.weights.size, "A policy")
            if (payload := protocol.join_chunks(learner_status.weights, (answer.chunk for answer in answers))) is None:
                log.warning("Weights arrived damaged, so they are asked for again.")
                return
            self.weights = Weights(payload, learner_status.version, time.monotonic())
        self.learner_status = learner_status

    def _upload(self) -> None:
        if not self.connected.wait(0.1) or not (oldest := self._upload_queue.oldest(0.1)):
            return
        entry, payload = oldest
        envelope = messages.Envelope(size=len(payload), checksum=entry.checksum)
        label = messages.Piece(label=messages.Label(sender=entry.sender, sequence=entry.sequence, episode=envelope))
        chunks = (messages.Piece(chunk=chunk) for chunk in protocol.chunks_of(payload))
        try:
            receipt = self._learner.Upload(itertools.chain([label], chunks), metadata=self._metadata)
        except grpc.RpcError as error:
            if error.code() not in _UNFIT:
                raise
            self.numbers[entry.sender, entry.sequence] = None
            self._upload_queue.set_aside(entry, error.details())
        else:
            self.numbers[entry.sender, entry.sequence] = receipt.episode if receipt.HasField("episode") else None
            self._upload_queue.remove(entry)
            self._next_number = max(self._next_number, receipt.episode + 1)


def _open_channel(link: LinkOptions) -> grpc.Channel:
    options: list[tuple[str, int | str]] = [
        *protocol.KEEPALIVE,
        ("grpc.enable_http_proxy", 0),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", int(1000 * _LONGEST_PAUSE)),
    ]
    if not link.certificate:
        return grpc.insecure_channel(link.address, options)
    credentials = grpc.ssl_channel_credentials(protocol.read_pem(link.certificate))
    if link.host == "localhost":  # which `address` gives as a number
        options.append(("grpc.ssl_target_name_override", link.host))
    return grpc.secure_channel(link.address, credentials, options)
