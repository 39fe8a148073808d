"""A policy on LeRobot's policy server, reached only through LeRobot's own client.

Its messages are MessagePack and plain arrays, so nothing that arrives is unpickled or run.
"""

import contextlib
import dataclasses
import threading
import time
import uuid
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from lerobot_rl.agents.lerobot import files
from lerobot_rl.agents.lerobot.model import import_lerobot, in_one_line, instructions_of
from lerobot_rl.agents.lerobot.source import PolicySource
from lerobot_rl.agents.spaces import Spaces
from lerobot_rl.errors import LeRobotRLError, LinkError
from lerobot_rl.spec.data_spec import DataSpec
from lerobot_rl.spec.episode import ACTION, Field, key_name

_NEEDED_BY = "A served policy"
_AS_SERVED = "as served"  # LeRobot's config wants semantics before the server has said its own

_sessions: "weakref.WeakValueDictionary[tuple[Any, ...], _Session]" = weakref.WeakValueDictionary()


def describe(source: PolicySource) -> tuple[Spaces, str]:
    """What the server's policy takes and gives, and the digest of its weights. The server stays free."""
    with _link_errors(f"Cannot reach {_name_of(source)}"), contextlib.closing(_connect(source)) as client:
        capabilities = client.capabilities
        features = _features_of(capabilities, source)
        by_name = {feature.name: feature for feature in (*capabilities.features, capabilities.action_feature)}
        names = {key_name(key): list(by_name[name].names) for key, (name, _) in features.items() if by_name[name].names}
        data_spec = DataSpec(round(1 / capabilities.action_interval, 6), names=names)
        return dataclasses.replace(files.spaces_of(features), data_spec=data_spec), str(client.artifact_identity)


class ServedModel:
    """A `Model` that asks the server for each chunk."""

    history = 1

    def __init__(self, source: PolicySource, identity: str | None) -> None:
        self._session = _Session.shared(source, identity)
        features = _features_of(self._session.client.capabilities, source)
        self.inputs = {key: name for key, (name, _) in features.items() if key != ACTION}
        self._queue: list[torch.Tensor] = []
        self._is_first = True

    def check(self) -> None:
        self._session.check()

    def reset(self) -> None:
        self._queue = []
        self._is_first = True

    def select_action(self, steps: TensorDictBase) -> torch.Tensor:
        if not self._queue:
            self._queue = list(self.chunk([steps], self._is_first).unbind(1))
            self._is_first = False
        return self._queue.pop(0)

    def chunk(self, history: Sequence[TensorDictBase], is_first: bool) -> torch.Tensor:
        steps = history[-1]
        if is_first:
            self._session.reset()
        chunks = []
        for row, instruction in enumerate(instructions_of(steps)):
            observation = {name: steps[key][row].numpy(force=True) for key, name in self.inputs.items()}
            chunks.append(self._session.infer(observation, instruction))
        return torch.stack(chunks)

    def typical_action(self) -> None:
        return None


class _Session:
    """A server admits one client at a time, so the policies of a process share it until the last one is gone."""

    def __init__(self, source: PolicySource, identity: str | None) -> None:
        self._name = _name_of(source)
        self._lock = threading.Lock()
        self._is_lost = False
        self._inference = import_lerobot("inference", _NEEDED_BY)
        self._policies = import_lerobot("policies", _NEEDED_BY)
        with _link_errors(f"Cannot use {self._name}"):
            self.client = _connect(source)
            self._close = weakref.finalize(self, _close, self.client)
            try:
                self._admit(source, identity)
            except BaseException:
                self._close()
                raise

    @classmethod
    def shared(cls, source: PolicySource, identity: str | None) -> "_Session":
        key = source.endpoint, source.deployment, identity
        session = _sessions.get(key)
        if session is not None and not session._is_alive():
            session._close()
            session = None
        if session is None:
            session = _sessions[key] = cls(source, identity)
        return session

    def check(self) -> None:
        if not self._is_alive():
            raise LinkError(f"Lost {self._name}. Start again once it is back.")

    def reset(self) -> None:
        with self._exchange():
            self.client.control("reset", self.client.generation + 1)

    def infer(self, observation: dict[str, np.ndarray], instruction: str) -> torch.Tensor:
        """A `[chunk, A]` chunk. Frames are given with their channels first."""
        client = self.client
        with self._exchange():
            features = {each.name: _as_served(observation[each.name], each) for each in client.capabilities.features}
            now = time.monotonic()
            name = uuid.uuid4().hex
            request = self._inference.ChunkRequest(
                observation=self._inference.ObservationSnapshot(features, now, instruction, observation_id=name),
                continuation=self._policies.QueueSnapshot(client.generation, 0, 0, None, None, ()),
                request_id=name,
                generation=client.generation,
                mode=self._inference.ExecutionMode.CHUNK,
                delay=0,
                submitted_at=now,
            )
            actions = client.infer(request, cancelled=lambda: not client.present).canonical_actions
            if not actions.isfinite().all():
                raise ValueError("its actions are not finite")
        return actions.clone()

    def _is_alive(self) -> bool:
        return not self._is_lost and self.client.present

    def _admit(self, source: PolicySource, identity: str | None) -> None:
        """The env was checked against these features, rate and names when the policy was described."""
        client = self.client
        if identity not in (None, client.artifact_identity):
            raise ValueError("it now serves other weights or settings than this run began with")
        client.admit(
            features=client.capabilities.features,
            action_feature=client.capabilities.action_feature,
            semantics=source.semantics or client.descriptor["semantics"],
            action_interval=client.capabilities.action_interval,
            mode="chunk",
        )

    @contextlib.contextmanager
    def _exchange(self) -> Iterator[None]:
        """After any failure the server may still be at work on the request, so the session is not used again."""
        with self._lock:
            self.check()
            try:
                with _link_errors(f"Lost {self._name}"):
                    yield
            except BaseException:
                self._is_lost = True
                raise


def _connect(source: PolicySource) -> Any:
    config = import_lerobot("inference", _NEEDED_BY).RemoteInferenceConfig(
        endpoint=source.endpoint,
        deployment=source.deployment,
        semantics=source.semantics or _AS_SERVED,
        chunk_merge="append",  # we align chunks ourselves, which asks nothing of the server
        action_timeout_s=source.timeout,
        encoding=source.encoding,
        zenoh_config_path=source.zenoh_config,
        zenoh_mode=source.zenoh_mode,
    )
    return import_lerobot("remote_inference", _NEEDED_BY).RemoteClient.connect(config)


def _close(client: Any) -> None:
    with contextlib.suppress(Exception):  # a server that does not answer frees the session by itself
        client.close()


def _features_of(capabilities: Any, source: PolicySource) -> files.Features:
    action = capabilities.action_feature
    features = {ACTION: (action.name, Field(action.shape, np.dtype("f4")))}
    for feature in capabilities.features:
        key, field = files.key_and_field(feature.name, feature.shape)
        features[key] = feature.name, field
    return files.with_cameras(features, source.cameras)


def _as_served(values: np.ndarray, feature: Any) -> np.ndarray:
    if feature.kind == "rgb":
        return values.transpose(1, 2, 0)
    return values.astype(feature.dtype).reshape(feature.shape)


def _name_of(source: PolicySource) -> str:
    return f"the policy server '{source.deployment}' at {source.endpoint}"


@contextlib.contextmanager
def _link_errors(start: str) -> Iterator[None]:
    try:
        yield
    except LeRobotRLError:
        raise
    except Exception as error:  # Zenoh, LeRobot's transport and its protocol each have errors of their own
        raise LinkError(f"{start}: {in_one_line(error)}.") from error
