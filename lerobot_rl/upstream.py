"""Every use of a private TorchRL or TensorDict name. tests/test_upstream.py fails if one moves."""

import collections
import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, TensorDict, TensorDictBase
from tensordict.utils import is_non_tensor
from torchrl._utils import seed_generator
from torchrl.data.replay_buffers import Sampler, TensorDictReplayBuffer, TensorStorage, Writer

from lerobot_rl.errors import ConfigError, SchemaError, StorageError
from lerobot_rl.spec.episode import PER_EPISODE, TASK, Columns, Key, key_name


def to_tensordict(columns: Columns, batch_size: tuple[int, ...]) -> TensorDict:
    """Wrap arrays without copying them, and without the constructor's checks, which cost more than sampling state."""
    return of_tensors(tuple(columns), list(map(torch.from_numpy, columns.values())), batch_size)


def of_tensors(keys: tuple[Key, ...], tensors: list[Any], batch_size: tuple[int, ...]) -> TensorDict:
    """As `to_tensordict`, from a tensor for each key."""
    places = _tree(keys)
    size = torch.Size(batch_size)
    nodes = []
    entries: list[dict[str, Any]] = []
    for _ in range(len(places) - len(keys) + 1):
        nodes.append(object.__new__(TensorDict))
        entries.append({})
        nodes[-1].__dict__ = {"_device": None, "_tensordict": entries[-1], "_batch_size": size, "_td_dim_names": None}
    for (parent, name), value in zip(places, nodes[1:] + tensors, strict=True):
        entries[parent][name] = value
    return nodes[0]


def lazy_tensordict(
    readers: Mapping[Key, Callable[[], np.ndarray]], batch_size: tuple[int, ...], note: Callable[[Key], None]
) -> TensorDict:
    """A TensorDict that reads each leaf when it is first needed, and calls `note` with each key that is looked up."""
    places = _tree(tuple(readers))
    size = torch.Size(batch_size)
    entries = [_LazyEntries((), note)]
    for parent, name in places[: len(places) - len(readers)]:
        entries.append(_LazyEntries((*entries[parent].path, name), note))
    nodes = [object.__new__(TensorDict) for _ in entries]
    for node, own in zip(nodes, entries, strict=True):
        node.__dict__ = {"_device": None, "_tensordict": own, "_batch_size": size, "_td_dim_names": None}
    for (parent, name), entry in zip(places, [*nodes[1:], *readers.values()], strict=True):
        entries[parent].data[name] = entry
    return nodes[0]


class _LazyEntries(collections.UserDict):
    """No subclass of `dict`, whose own methods would hand out the readers."""

    def __init__(self, path: Key, note: Callable[[Key], None]) -> None:
        super().__init__()
        self.path = path
        self._note = note

    def __contains__(self, name: Any) -> bool:
        if isinstance(name, str):
            self._note((*self.path, name))
        return name in self.data

    def __getitem__(self, name: str) -> Any:
        if name in self and callable(self.data[name]):
            self.data[name] = torch.from_numpy(self.data[name]())
        return self.data[name]

    def copy(self) -> Any:
        return dict(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


@functools.lru_cache(maxsize=64)
def _tree(keys: tuple[Key, ...]) -> list[tuple[int, str]]:
    """The parent's number and the name of each branch below the root, and then of each leaf."""
    paths = list(dict.fromkeys([(), *(key[:depth] for key in keys for depth in range(1, len(key)))]))
    return [(paths.index(key[:-1]), key[-1]) for key in (*paths[1:], *keys)]


def to_columns(
    data: TensorDictBase, skip: Mapping[Key, frozenset[str]] | None = None, *, add_time: bool = False
) -> Columns:
    """The leaves as arrays, sharing memory where they are on the CPU. `skip` lists names to leave out, by parent."""
    columns: Columns = {}
    pending: list[tuple[Key, TensorDictBase]] = [((), data)]
    for path, node in pending:
        skipped = skip.get(path, ()) if skip else ()
        for name, value in node._tensordict.items() if type(node) is TensorDict else node.items():
            if name in skipped:
                continue
            key = path + (name,)  # noqa: RUF005 (twice as fast as unpacking, and this runs for every key of every step)
            if type(value) is TensorDict:
                pending.append((key, value))
            elif isinstance(value, torch.Tensor):
                try:
                    columns[key] = value.numpy()[None] if add_time else value.numpy()
                except (TypeError, RuntimeError):
                    columns[key] = _to_cpu(value[None] if add_time else value, key)
            elif isinstance(value, TensorDictBase) and not is_non_tensor(value):
                pending.append((key, value))
            elif _may_be_text(key):
                text = np.array(value.data if type(value) is NonTensorData else value.tolist(), object)
                if text.shape not in ((), node.batch_size):
                    raise SchemaError(f"'{key_name(key)}' must be one sentence or id for each step.")
                columns[key] = np.broadcast_to(text, (1, *node.batch_size) if add_time else node.batch_size)
            elif not (key[0] == "next" and _may_be_text(key[1:])):  # an env gives its task on both sides
                raise SchemaError(f"'{key_name(key)}' is not a tensor.")
    return columns


def _may_be_text(key: Key) -> bool:
    return key == TASK or (len(key) > 1 and key[0] == PER_EPISODE)


def has_entry(data: TensorDictBase, name: str) -> bool:
    """As `name in data.keys()`, which takes a twentieth of the time of adding a step."""
    return name in (data._tensordict if type(data) is TensorDict else data.keys())


def _to_cpu(tensor: torch.Tensor, key: Key) -> np.ndarray:
    try:
        return tensor.numpy(force=True)
    except TypeError as error:
        raise SchemaError(f"'{key_name(key)}' is {tensor.dtype}, which cannot be stored; use float32.") from error


def next_seed(seed: int) -> int:
    """The seed that TorchRL gives the next member of a batch of envs."""
    return seed_generator(seed)


def declare_native_autoreset(env: Any) -> None:
    """As TorchRL marks an `IsaacLabWrapper(native_autoreset=True)`."""
    env._torchrl_native_autoreset = True


def unused_copy(sampler: Sampler) -> Sampler:
    """A stock sampler with the same settings, and no epoch under way."""
    sampler = copy.deepcopy(sampler)
    sampler._empty()
    return sampler


def refuse_edit(*args: Any, **kwargs: Any) -> Any:
    raise StorageError("Stored steps cannot be edited in place. Write with extend or add; relabel with edit or derive.")


class StorageBase(TensorStorage):
    """Gives stock samplers the ring's shape, seam and revision, all of which follow from `span`."""

    supports_conditional_update = False
    set = refuse_edit
    revision = 0  # counts the changes that `span` does not show

    def __init__(self, capacity: int) -> None:
        super().__init__(None, capacity)
        self.initialized = True  # or a multi-process collector would write made-up steps, and then empty the buffer

    def attach(self, buffer: Any) -> None:
        """TorchRL keeps a storage's buffers alive to tell them of writes. Ours follow the folder instead."""

    def span(self) -> tuple[int, int]:
        """How many steps were ever evicted, and how many were ever stored."""
        raise NotImplementedError

    @property
    def _is_full(self) -> bool:
        return self.span()[0] > 0  # to a stock sampler, "full" means that an episode may wrap around

    @property
    def _last_cursor_index(self) -> int | None:
        start, stop = self.span()
        return (stop - 1) % (stop - start) if stop > start else None

    @property
    def _mutation_revision(self) -> int:
        return sum(self.span()) + (self.revision << 48)

    def _empty(self) -> None:
        """The writer has already evicted everything."""


class WriterBase(Writer):
    """A writer whose whole state is in the buffer's folder."""

    def steps_written(self) -> int:
        raise NotImplementedError

    def clear(self) -> None:
        raise NotImplementedError

    @property
    def _write_count(self) -> int:
        return self.steps_written()

    def _empty(self, empty_write_count: bool = True) -> None:
        self.clear()

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: Any) -> None:
        """There is nothing to save or restore."""

    dumps = loads = load_state_dict


class _OwnSignature:
    """TorchRL's metaclasses would show `*args, **kwargs` in `help` and in a notebook's tooltips."""

    __signature__: inspect.Signature

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.__signature__ = inspect.signature(functools.partial(cls.__init__, None))


class SamplerBase(_OwnSignature, Sampler):
    def _empty(self) -> None:
        """Our samplers notice evictions by themselves."""


class BufferBase(_OwnSignature, TensorDictReplayBuffer):
    """Names the parts of TorchRL's buffer that our own `sample` has to use."""

    __setitem__ = set_ = set_at_ = update_ = refuse_edit
    _service_backend_resolved = True  # so that a backend that was set for stock buffers passes ours by

    @classmethod
    def _ServiceClass(cls, *args: Any, **kwargs: Any) -> Any:
        """TorchRL would start a Ray with Ray's own defaults, which reach beyond this machine."""
        raise ConfigError("This buffer is a folder, and takes no service_backend. RemoteSampler fills it from Ray.")

    def set_storage(self, *args: Any, **kwargs: Any) -> Any:
        raise ConfigError("A buffer's storage and writer are its folder, and cannot be replaced. Open another buffer.")

    set_writer = set_storage

    def query(self, *args: Any, **kwargs: Any) -> Any:
        raise ConfigError("query would read every frame. Use view(function).episodes(), which reads those it returns.")

    @property
    def collate_fn(self) -> Callable[[TensorDictBase], Any]:
        return self._collate_fn

    @property
    def has_transforms(self) -> bool:
        return bool(self._transform._modules["transforms"]._modules)  # `len(self.transform)` takes ten times as long

    def count_sample(self, steps: int) -> None:
        """Keep the counters that `stats` reports."""
        self._sample_call_count_value += 1
        self._sampled_item_count_value += steps

    def restore_batch_size(self, batch_size: int | None) -> None:
        self._batch_size = batch_size
