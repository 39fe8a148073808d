"""What a pickle's classes and their instances become: names and fields, with no behaviour."""

import dataclasses
import re
import sys
from typing import Any

import numpy as np

from lerobot_rl.data.limits import check_nesting
from lerobot_rl.errors import DatasetError

OBJECT_BYTES = 32
"""What one Python object counts for against the size limit."""

# Values that pickle as a call, and that buffers keep beside their data.
_VALUES = re.compile(
    r"(numpy\.random|datetime|pathlib|decimal|fractions|collections|zoneinfo)\..*|torch\.device|random\.Random"
    r"|types\.SimpleNamespace|functools\.partial|builtins\.(getattr|slice|range|complex|object)|logging\.getLogger"
    r"|re\._compile|array\._array_reconstructor|pyvers\..*|torch\.serialization\._get_layout"
)


@dataclasses.dataclass(frozen=True, slots=True)
class Name:
    """A class or function that a pickle refers to."""

    text: str

    def makes_a_value(self) -> bool:
        """Whether a call of it builds an instance, such as an enum's member, rather than being made for its effect.

        No call is made either way. This only decides whether the file is data with an oddity in it, or is refused.
        """
        package, last = self.text.partition(".")[0], self.text.rpartition(".")[2]
        is_a_class = last.lstrip("_")[:1].isupper() and package not in sys.stdlib_module_names
        return is_a_class or bool(_VALUES.fullmatch(self.text))


class Instance(dict[Any, Any]):
    """The fields of an instance of the class named `kind`. One that was also a list has its items under "items"."""

    __slots__ = ("kind",)

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def take(self, state: Any) -> None:
        """Keep what `__setstate__` would have been given."""
        with_slots = type(state) is tuple and len(state) == 2 and all(isinstance(s, dict | None) for s in state)
        for fields in state if with_slots else [state]:
            if isinstance(fields, dict):
                self.update(fields)
            elif fields is not None:
                self["__state__"] = fields
        if isinstance(entries := self.get("_tensordict"), dict):  # a TensorDict
            self._keep_only(entries | {"_batch_size": self.get("_batch_size")})
        elif isinstance(entries := self.get("tensordict"), dict) and isinstance(self.get("non_tensordict"), dict):
            others = self["non_tensordict"]  # of a tensorclass, as which a TensorDict also holds text
            self._keep_only(entries | {key: others[key] for key in others if not str(key).startswith("_")})

    def _keep_only(self, fields: dict[Any, Any]) -> None:
        self.clear()
        self.update(fields)


class _Cycle(Exception):
    pass


def measure(value: Any) -> int:
    """The bytes of a value with repeated references spelled out. Refuses one that nests too deeply.

    An instance's field that leads back to what holds it, as a link to a parent does, is set to None.
    """
    try:
        return _measure(value, {}, 0)[0]
    except _Cycle:
        raise DatasetError("its contents contain themselves.") from None


def _measure(value: Any, known: dict[int, tuple[int, int] | None], depth: int) -> tuple[int, int]:
    """Its bytes, and how deeply it nests. `known` has None for a container that is being measured, or is in a cycle."""
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return OBJECT_BYTES + (value.nbytes or max(value.shape, default=0)), 0
    if isinstance(value, str | bytes):
        return OBJECT_BYTES + len(value), 0
    if not isinstance(value, _CONTAINERS):
        return OBJECT_BYTES, 0
    if id(value) not in known:
        check_nesting(depth)
        known[id(value)] = None
        known[id(value)] = _measure_items(value, known, depth)
    if (measured := known[id(value)]) is None:
        raise _Cycle
    check_nesting(depth + measured[1])
    return measured


_CONTAINERS = (dict, list, tuple, np.ndarray)


def _measure_items(value: Any, known: dict[int, tuple[int, int] | None], depth: int) -> tuple[int, int]:
    size, height = OBJECT_BYTES, 0
    if isinstance(value, np.ndarray):
        size += max(value.shape, default=0)
    items = value.items() if isinstance(value, dict) else enumerate(getattr(value, "flat", value))
    for key, item in items:
        try:
            if type(item) is np.ndarray and item.nbytes and not item.dtype.hasobject:  # the commonest, without a call
                item_size, item_height = OBJECT_BYTES + item.nbytes, 0
            else:
                item_size, item_height = (OBJECT_BYTES, 0) if type(item) is float else _measure(item, known, depth + 1)
        except _Cycle:
            if not isinstance(value, Instance):
                raise
            value[key], item_size, item_height = None, 0, 0
        size += item_size
        if item_height >= height:
            height = item_height + 1
    return size, height
