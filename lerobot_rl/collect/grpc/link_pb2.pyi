from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Envelope(_message.Message):
    __slots__ = ("size", "checksum")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    size: int
    checksum: int
    def __init__(self, size: _Optional[int] = ..., checksum: _Optional[int] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("actor", "description", "snapshot", "status", "leaving")
    class DescriptionEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ACTOR_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    LEAVING_FIELD_NUMBER: _ClassVar[int]
    actor: str
    description: _containers.ScalarMap[str, str]
    snapshot: int
    status: ActorStatus
    leaving: bool
    def __init__(self, actor: _Optional[str] = ..., description: _Optional[_Mapping[str, str]] = ..., snapshot: _Optional[int] = ..., status: _Optional[_Union[ActorStatus, _Mapping]] = ..., leaving: bool = ...) -> None: ...

class ActorStatus(_message.Message):
    __slots__ = ("backlog", "policy_hz", "policy_slow_hz", "weight_age", "late_rate")
    BACKLOG_FIELD_NUMBER: _ClassVar[int]
    POLICY_HZ_FIELD_NUMBER: _ClassVar[int]
    POLICY_SLOW_HZ_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_AGE_FIELD_NUMBER: _ClassVar[int]
    LATE_RATE_FIELD_NUMBER: _ClassVar[int]
    backlog: int
    policy_hz: float
    policy_slow_hz: float
    weight_age: float
    late_rate: float
    def __init__(self, backlog: _Optional[int] = ..., policy_hz: _Optional[float] = ..., policy_slow_hz: _Optional[float] = ..., weight_age: _Optional[float] = ..., late_rate: _Optional[float] = ...) -> None: ...

class Answer(_message.Message):
    __slots__ = ("learner_status", "chunk")
    LEARNER_STATUS_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    learner_status: LearnerStatus
    chunk: bytes
    def __init__(self, learner_status: _Optional[_Union[LearnerStatus, _Mapping]] = ..., chunk: _Optional[bytes] = ...) -> None: ...

class LearnerStatus(_message.Message):
    __slots__ = ("phase", "snapshot", "version", "weights", "updates_per_s", "progress")
    class Phase(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        WAIT: _ClassVar[LearnerStatus.Phase]
        WARM_UP: _ClassVar[LearnerStatus.Phase]
        ACT: _ClassVar[LearnerStatus.Phase]
        FINISHED: _ClassVar[LearnerStatus.Phase]
    WAIT: LearnerStatus.Phase
    WARM_UP: LearnerStatus.Phase
    ACT: LearnerStatus.Phase
    FINISHED: LearnerStatus.Phase
    PHASE_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    UPDATES_PER_S_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    phase: LearnerStatus.Phase
    snapshot: int
    version: int
    weights: Envelope
    updates_per_s: float
    progress: Progress
    def __init__(self, phase: _Optional[_Union[LearnerStatus.Phase, str]] = ..., snapshot: _Optional[int] = ..., version: _Optional[int] = ..., weights: _Optional[_Union[Envelope, _Mapping]] = ..., updates_per_s: _Optional[float] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("activity", "updates", "updates_due", "updates_per_s", "env_steps", "online_steps", "episodes")
    ACTIVITY_FIELD_NUMBER: _ClassVar[int]
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    UPDATES_DUE_FIELD_NUMBER: _ClassVar[int]
    UPDATES_PER_S_FIELD_NUMBER: _ClassVar[int]
    ENV_STEPS_FIELD_NUMBER: _ClassVar[int]
    ONLINE_STEPS_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    activity: str
    updates: int
    updates_due: int
    updates_per_s: float
    env_steps: int
    online_steps: int
    episodes: int
    def __init__(self, activity: _Optional[str] = ..., updates: _Optional[int] = ..., updates_due: _Optional[int] = ..., updates_per_s: _Optional[float] = ..., env_steps: _Optional[int] = ..., online_steps: _Optional[int] = ..., episodes: _Optional[int] = ...) -> None: ...

class Piece(_message.Message):
    __slots__ = ("label", "chunk")
    LABEL_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    label: Label
    chunk: bytes
    def __init__(self, label: _Optional[_Union[Label, _Mapping]] = ..., chunk: _Optional[bytes] = ...) -> None: ...

class Label(_message.Message):
    __slots__ = ("sender", "sequence", "episode")
    SENDER_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    EPISODE_FIELD_NUMBER: _ClassVar[int]
    sender: str
    sequence: int
    episode: Envelope
    def __init__(self, sender: _Optional[str] = ..., sequence: _Optional[int] = ..., episode: _Optional[_Union[Envelope, _Mapping]] = ...) -> None: ...

class Correction(_message.Message):
    __slots__ = ("sender", "sequence", "success")
    SENDER_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    SUCCESS_FIELD_NUMBER: _ClassVar[int]
    sender: str
    sequence: int
    success: bool
    def __init__(self, sender: _Optional[str] = ..., sequence: _Optional[int] = ..., success: bool = ...) -> None: ...

class Receipt(_message.Message):
    __slots__ = ("episode",)
    EPISODE_FIELD_NUMBER: _ClassVar[int]
    episode: int
    def __init__(self, episode: _Optional[int] = ...) -> None: ...
