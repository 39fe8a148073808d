"""A shortcut for pickles of very many small arrays, such as a list of steps or of short episodes.

NumPy spends some twenty opcodes on an array, always the same ones. Where they stand just as expected, they are matched
in one go, which takes a fifth of the time. Anything else is left to the unpickler, which gives the same result.
"""

import functools
import io
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from lerobot_rl.data.readers.safe_constructors import DType

RECONSTRUCT, FROM_BUFFER = "numpy.core.multiarray._reconstruct", "numpy.core.numeric._frombuffer"

# In `pickletools`' terms: h is BINGET, K and M are numbers, \x85 to \x87 and t make tuples, \x94 is MEMOIZE, R is
# REDUCE and b is BUILD. The bytes of the array stand between the two patterns of a protocol.
_SHAPE = rb"((?:K.|M..){1,3})([\x85-\x87])\x94"
_BEFORE_4 = re.compile(rb"h.K\x00\x85\x94h.\x87\x94R\x94\(K\x01" + _SHAPE + rb"h(.)\x89(?:C(.)|B(....))", re.DOTALL)
_AFTER_4 = b"\x94t\x94b"
_BEFORE_5 = re.compile(rb"\(\x96(.{8})", re.DOTALL)
_AFTER_5 = re.compile(rb"\x94h(.)" + _SHAPE + rb"h(.)t\x94R\x94", re.DOTALL)


class SmallArrays:
    """Each method is called just after its function was fetched from the memo, and returns the array or None."""

    def __init__(self, file: "io.BufferedReader[Any]", memo: dict[int, Any]) -> None:
        self._peek, self._skip, self._memo = file.peek, file.read, memo
        self._form = functools.lru_cache(256)(functools.partial(_checked_form, memo))

    def by_function(self) -> dict[str, Callable[[], np.ndarray | None]]:
        return {RECONSTRUCT: self._of_protocol_4, FROM_BUFFER: self._of_protocol_5}

    def _of_protocol_4(self) -> np.ndarray | None:
        if not (before := _BEFORE_4.match(ahead := self._peek())):
            return None
        sides, tuple_code, dtype, short_size, size = before.groups()
        if not (form := self._form(sides, tuple_code, dtype, short_size or size)):
            return None
        start = before.end()
        if not ahead.startswith(_AFTER_4, stop := start + form[2]):
            return None
        self._skip(stop + len(_AFTER_4))
        array = np.ndarray(form[0], form[1], data := ahead[start:stop])
        memo, first = self._memo, len(self._memo)
        memo[first] = memo[first + 1] = memo[first + 5] = None  # tuples of arguments, to which nothing refers again
        memo[first + 2], memo[first + 3], memo[first + 4] = array, form[0], data
        return array

    def _of_protocol_5(self) -> np.ndarray | None:
        if not (before := _BEFORE_5.match(ahead := self._peek())):
            return None
        start = before.end()
        stop = start + int.from_bytes(before[1], "little")
        if stop > len(ahead) or not (after := _AFTER_5.match(ahead, stop)):
            return None
        dtype, sides, tuple_code, order = after.groups()
        if type(order := self._memo.get(order[0])) is not str or order != "C":
            return None
        if not (form := self._form(sides, tuple_code, dtype, before[1])):
            return None
        self._skip(after.end())
        array = np.ndarray(form[0], form[1], data := ahead[start:stop])
        memo, first = self._memo, len(self._memo)
        memo[first], memo[first + 1], memo[first + 2], memo[first + 3] = data, form[0], None, array
        return array


def _checked_form(
    memo: dict[int, Any], sides: bytes, tuple_code: bytes, dtype: bytes, size: bytes
) -> tuple[Any, ...] | None:
    """The shape, the dtype and the number of bytes, if those agree and the array holds numbers."""
    numbers = re.findall(rb"K.|M..", sides, re.DOTALL)
    shape = tuple(int.from_bytes(number[1:], "little") for number in numbers)
    kind, count = memo.get(dtype[0]), int.from_bytes(size, "little")
    if not isinstance(kind, DType) or kind.real.kind not in "biuf" or len(shape) != tuple_code[0] - 0x84:
        return None
    return (shape, kind.real, count) if count == math.prod(shape) * kind.real.itemsize else None
