"""A bag's message types, made safe for `rosbags`, which writes each as Python source and runs that.

So nothing of a definition reaches it but plain identifiers, known base types and bounded sizes. Constants, whose values
are free text, are left out: no message holds them.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

from lerobot_rl.data.limits import check_nesting
from lerobot_rl.errors import DatasetError, import_extra

_FIELD_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
_TYPE_NAME = re.compile(rf"{_FIELD_NAME.pattern}(/{_FIELD_NAME.pattern})+")
_BASE_TYPES = {"bool", "byte", "char", "float32", "float64", "string"}
_BASE_TYPES |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_LONGEST_DEFINITION = 1 << 18
_MOST_FIELDS = 10_000  # with nested types and their fixed arrays spelled out, as the generated source has them
_IDL_HEADING = re.compile(r"^={80}\nIDL: .*\n", re.MULTILINE)


def deserializer(type_name: str, definition: str, is_idl: bool, is_ros1: bool) -> Callable[[bytes], Any]:
    """Without a definition, as in ROS 2 bags before Iron, the type must be a standard one."""
    store = _store(type_name, definition, is_idl)
    deserialize = store.deserialize_ros1 if is_ros1 else store.deserialize_cdr

    def message(data: bytes) -> Any:
        try:
            return deserialize(data, type_name)
        except Exception as error:  # generated code raises whatever its unpacking does
            raise DatasetError(f"a message is damaged, or is no {type_name} ({error!s:.80}).") from error

    return message


@functools.lru_cache(64)  # the bags of a folder have the same types
def _store(type_name: str, definition: str, is_idl: bool) -> Any:
    typesys = import_extra("rosbags.typesys", "ros")
    if not definition.strip():
        store = typesys.get_typestore(typesys.Stores.ROS2_HUMBLE)
        if type_name not in store.types:
            raise DatasetError(
                f"the bag lacks the definition of {type_name:.80}. Convert it to MCAP where that is installed."
            )
        return store
    if len(definition) > _LONGEST_DEFINITION:
        raise DatasetError(
            f"the definition of {type_name:.80} is over the limit of {_LONGEST_DEFINITION:,} characters."
        )
    if not _TYPE_NAME.fullmatch(type_name):
        raise DatasetError(f"{type_name!r:.80} is not the name of a message type.")
    try:
        parsed = {} if is_idl else typesys.get_types_from_msg(definition, type_name)
        for part in filter(str.strip, _IDL_HEADING.split(definition)) if is_idl else ():
            parsed |= typesys.get_types_from_idl(part)
        checked: dict[str, Any] = {}
        _check(type_name, typesys.get_typestore(typesys.Stores.ROS2_HUMBLE).fielddefs | parsed, checked, {}, 0)
        store = typesys.get_typestore(typesys.Stores.EMPTY)
        store.register(checked)
    except DatasetError:
        raise
    except Exception as error:  # its parsers have no one error
        raise DatasetError(f"the bag's definition of {type_name} cannot be parsed.") from error
    return store


def _check(name: str, types: dict[str, Any], checked: dict[str, Any], counts: dict[str, int], depth: int) -> int:
    """Adds a type, and those that it uses, to `checked`. Returns its number of fields."""
    check_nesting(depth)
    if name in counts:
        return counts[name]
    if not _TYPE_NAME.fullmatch(name) or name not in types:
        raise DatasetError(f"the bag's definitions use {name!r:.80}, which is not a type that they define.")
    node = import_extra("rosbags.interfaces", "ros").Nodetype
    fields = types[name][1]
    count = 1
    for field, (kind, detail) in fields:
        length = 0
        is_fixed = kind == node.ARRAY
        if kind in (node.ARRAY, node.SEQUENCE):
            (kind, detail), length = detail
        is_base = kind == node.BASE and detail[0] in _BASE_TYPES and type(detail[1]) is int
        if not (
            _FIELD_NAME.fullmatch(field) and type(length) is int and length >= 0 and (is_base or kind == node.NAME)
        ):
            raise DatasetError(f"the field {field!r:.80} of {name} has a name or a type that is not read.")
        each = 1 if is_base else _check(detail, types, checked, counts, depth + 1)
        is_spelled_out = is_fixed and not (is_base and detail[0] != "string")
        count += each * length if is_spelled_out else each
    if count > _MOST_FIELDS:
        raise DatasetError(f"{name} has {count:,} fields, over the limit of {_MOST_FIELDS:,}.")
    checked[name] = ([], fields)
    counts[name] = count
    return count
