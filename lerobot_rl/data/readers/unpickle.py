"""Read pickled arrays, tensors and containers without running code from the file.

No name in a pickle is ever imported. Each allowed one maps to a stand-in below that checks its arguments, because
even NumPy's own constructors can be made to allocate without bound or to follow a made-up pointer.
"""

import io
import math
import pickle
import re
import struct
from collections import deque
from collections.abc import Callable, Iterable
from typing import IO, Any, ClassVar

import numpy as np

from lerobot_rl.data.limits import check_nesting, check_size
from lerobot_rl.errors import DatasetError

_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_TORCH_STORAGES = {
    "Bool": "?",
    "Byte": "u1",
    "Char": "i1",
    "Short": "<i2",
    "Int": "<i4",
    "Long": "<i8",
    "Half": "<f2",
    "BFloat16": "<u2",
    "Float": "<f4",
    "Double": "<f8",
}
_OBJECT_BYTES = 32  # what one Python object counts for against the size limit


def unpickle(file: IO[bytes], limit: int, read_storage: Callable[[str], bytes] | None = None) -> Any:
    """Everything pickled in a stream, with tensors as arrays. Several pickles in a row are returned as a list.

    `limit` bounds the bytes read, allocated and referred to. `read_storage` serves a zipped `torch.save` file.
    """
    try:
        values = _Unpickler(file, _Budget(limit), read_storage).load_all()
    except DatasetError:
        raise
    except EOFError as error:
        raise DatasetError("the file is cut off.") from error
    except Exception as error:  # a damaged stream can break the parser or a stand-in in any way
        raise DatasetError(f"it is not a pickle, or is damaged ({type(error).__name__}: {error!s:.80}).") from error
    value = values[0] if len(values) == 1 else values
    check_size("its contents", _measure(value, {}, 0)[0], limit)
    return value


class _Budget:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.spent = 0

    def spend(self, size: int) -> None:
        self.spent += max(size, 0)
        if self.spent > self.limit:
            check_size("it is damaged or too large: it", self.spent, self.limit)


class _Stream:
    """The stream, with each read charged before it is made."""

    def __init__(self, file: IO[bytes], budget: _Budget) -> None:
        self._file = file
        self._budget = budget

    def read(self, size: int) -> bytes:
        self._budget.spend(size)
        if len(data := self._file.read(size)) < size:
            raise EOFError
        return data

    def readline(self) -> bytes:
        line = self._file.readline(self._budget.limit)
        self._budget.spend(len(line))
        if not line.endswith(b"\n"):
            raise EOFError
        return line

    def at_end(self) -> bool:
        return not self._file.peek(1).strip()  # type: ignore[attr-defined]


class _DType:
    """Numbers, text or objects. NumPy's own dtype would let a pickle set its size and flags."""

    def __init__(self, code: str | bytes, *flags: Any) -> None:
        self.code = _text(code)
        if not re.fullmatch(r"[biufO]\d{1,2}|[SU]\d{1,6}", self.code):
            raise DatasetError(f"it holds an array of dtype '{self.code:.20}', which is not read.")
        self.real = np.dtype("O" if self.code[0] == "O" else self.code)


class _Storage:
    """A tensor's memory. In the older format it is filled after the tensors that view it are made."""

    def __init__(self, kind: str, count: int) -> None:
        self.stored = np.dtype(_TORCH_STORAGES[kind])
        self.values = np.zeros(count, np.float32 if kind == "BFloat16" else self.stored)

    def fill(self, data: bytes) -> None:
        values = np.frombuffer(data, self.stored, len(self.values))
        # A bfloat16 is the upper half of a float32.
        self.values[:] = values if self.stored == self.values.dtype else (values.astype(np.uint32) << 16).view("f4")


class _Unpickler(pickle._Unpickler):
    """The pure-Python unpickler, since the C one sizes its memo by what the file claims and cannot be hooked."""

    dispatch: ClassVar[Any] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]
    memo: dict[int, Any]
    read: Callable[[int], bytes]

    def __init__(self, file: IO[bytes], budget: _Budget, read_storage: Callable[[str], bytes] | None = None) -> None:
        self._stream = _Stream(file, budget)
        super().__init__(self._stream, encoding="latin1")  # Python 2 stored arrays as text
        self._budget = budget
        self._read_storage = read_storage
        self._storages: dict[str, _Storage] = {}
        self._unbuilt: dict[int, np.ndarray] = {}

    def load_all(self) -> list[Any]:
        values = [self._next()]
        if type(values[0]) is int and values[0] == _TORCH_MAGIC:
            _version, _system, value, order = (self._next() for _ in range(4))
            for key in order:
                storage = self._storages[key]
                storage.fill(self._stream.read(8 + len(storage.values) * storage.stored.itemsize)[8:])
            return [value]
        while not self._stream.at_end():
            values.append(self._next())
        return values

    def _next(self) -> Any:
        self.memo = {}
        return self.load()

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        if module == "torch" and name.removesuffix("Storage") in _TORCH_STORAGES:
            return name.removesuffix("Storage")
        stand_ins = {
            "numpy.core.multiarray._reconstruct": self._new_array,
            "torch.storage._load_from_bytes": self._load_storage,
            "_codecs.encode": self._encode,
            **_STAND_INS,
        }
        if f"{module}.{name}" not in stand_ins:
            raise DatasetError(
                f"it refers to {module:.80}.{name:.80}, and loading that could run code. "
                "Save the data as dicts, lists and NumPy arrays."
            )
        return stand_ins[f"{module}.{name}"]

    def get_extension(self, code: int) -> None:
        raise DatasetError("it refers to a registered extension, and loading that could run code.")

    def persistent_load(self, identity: Any) -> _Storage:
        _, kind, key, _device, count = identity[:5]
        if _text(key) not in self._storages:
            self._budget.spend(count * np.dtype(_TORCH_STORAGES[_text(kind)]).itemsize)
            self._storages[key] = _Storage(kind, count)
            if self._read_storage:
                self._storages[key].fill(self._read_storage(key))
        return self._storages[key]

    def _load_storage(self, data: bytes) -> Any:
        self._budget.spend(len(data))
        return _Unpickler(io.BufferedReader(io.BytesIO(data)), self._budget).load_all()[0]

    def _encode(self, text: str, encoding: str) -> bytes:
        self._budget.spend(len(text))
        return text.encode({"latin1": "latin1"}[encoding])

    def _new_array(self, *arguments: Any) -> np.ndarray:
        array = np.empty(0, np.uint8)
        self._unbuilt[id(array)] = array
        return array

    def _load_build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, _DType):
            target.real = target.real.newbyteorder(state[1])
        elif self._unbuilt.pop(id(target), None) is not None:
            shape, dtype, fortran, data = state[-4:]
            data = data.encode("latin1") if isinstance(data, str) else data
            expected = (list, 1) if dtype.real.hasobject else (bytes, dtype.real.itemsize)
            if not isinstance(data, expected[0]) or len(data) != _count(shape) * expected[1]:
                raise ValueError("an array's shape does not match its data")
            self._budget.spend(len(data))
            target.__setstate__((1, tuple(shape), dtype.real, bool(fortran), data))
        elif not isinstance(target, dict):  # an OrderedDict may carry attributes, which are of no use here
            raise ValueError("state was given to something that takes none")

    def _load_bytearray(self) -> None:
        self.stack.append(self.read(struct.unpack("<Q", self.read(8))[0]))

    def _check_keys(self, keys: Iterable[Any]) -> None:
        for key in keys:
            if type(key) is not str:  # hashing a deep or self-repeating tuple would crash or never end
                check_size("a key", _measure(key, {}, 0)[0], 1 << 16)

    dispatch[pickle.BUILD[0]] = _load_build
    dispatch[pickle.BYTEARRAY8[0]] = _load_bytearray


def _with_checked_keys(opcode: bytes, keys: slice) -> None:
    load = _Unpickler.dispatch[opcode[0]]

    def checked(self: _Unpickler) -> None:
        self._check_keys(self.stack[keys])
        load(self)

    _Unpickler.dispatch[opcode[0]] = checked


_with_checked_keys(pickle.SETITEM, slice(-2, -1))
_with_checked_keys(pickle.SETITEMS, slice(0, None, 2))
_with_checked_keys(pickle.DICT, slice(0, None, 2))
_with_checked_keys(pickle.ADDITEMS, slice(None))
_with_checked_keys(pickle.FROZENSET, slice(None))


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("text was expected")
    return value


def _count(shape: Any) -> int:
    if len(shape) > 32 or not all(type(side) is int and 0 <= side < 2**40 for side in shape):
        raise ValueError("an array has an impossible shape")
    return math.prod(shape)


def _from_buffer(data: Any, dtype: _DType, shape: Any, order: Any, axes: Any = None) -> np.ndarray:
    _count(shape)
    if not isinstance(data, bytes):
        raise TypeError("bytes were expected")
    values = np.frombuffer(data, dtype.real)
    return values.reshape(shape).transpose(axes) if axes else values.reshape(shape, order=order)


def _scalar(dtype: _DType, data: bytes | str = b"") -> Any:
    if not dtype.real.itemsize:
        return ""
    return _from_buffer(data.encode("latin1") if isinstance(data, str) else data, dtype, (), "C")[()]


def _tensor(storage: _Storage, offset: int, shape: Any, strides: Any, *ignored: Any) -> np.ndarray:
    return _view(storage.values, offset, shape, strides)


def _view(values: np.ndarray, offset: int, shape: Any, strides: Any) -> np.ndarray:
    _count((offset, *strides))
    if not _count(shape):
        return np.empty(shape, values.dtype)
    # Given a buffer, the constructor checks that the strides stay within it.
    return np.ndarray(shape, values.dtype, values, offset * values.itemsize, [s * values.itemsize for s in strides])


def _untyped_tensor(storage: _Storage, offset: int, shape: Any, strides: Any, *more: Any) -> np.ndarray:
    """Dtypes that came to torch later, such as uint64, are saved as bytes with the dtype beside them."""
    return _view(storage.values.view(np.dtype(_text(more[2]))), offset, shape, strides)


def _jax_array(new_array: Any, arguments: Any, state: Any, *ignored: Any) -> np.ndarray:
    shape, dtype, fortran, data = state[-4:]
    return _from_buffer(data, dtype, shape, "F" if fortran else "C")


def _sequence(items: Any = (), *ignored: Any) -> list[Any]:
    if not isinstance(items, list | tuple):
        raise TypeError("a list was expected")
    return items if isinstance(items, list) else list(items)


def _mapping(pairs: Any = ()) -> dict[str, Any]:
    return {_text(key): value for key, value in _sequence(pairs)}


def _bytes(data: Any = b"", encoding: Any = None) -> bytes:
    return data if isinstance(data, bytes) else _text(data).encode("latin1")


_STAND_INS: dict[str, Any] = {
    "numpy.ndarray": None,  # only ever an argument of `_reconstruct`
    "numpy.dtype": lambda *arguments: _DType(*arguments),
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "jax._src.array._reconstruct_array": _jax_array,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _untyped_tensor,
    "torch.storage.UntypedStorage": "Byte",
    **{f"torch.uint{bits}": f"<u{bits // 8}" for bits in (16, 32, 64)},
    "torch._utils._rebuild_parameter": lambda data, *ignored: data,
    "collections.OrderedDict": _mapping,
    "collections.defaultdict": lambda *factory: {},
    "collections.deque": _sequence,
    "builtins.dict": _mapping,
    **dict.fromkeys(["builtins.list", "builtins.tuple", "builtins.set", "builtins.frozenset"], _sequence),
    **dict.fromkeys(["builtins.bytes", "builtins.bytearray"], _bytes),
    **dict.fromkeys(["builtins.int", "builtins.long", "builtins.float"], None),  # factories of a defaultdict
}


def _measure(value: Any, known: dict[int, tuple[int, int]], depth: int) -> tuple[int, int]:
    """The bytes of a value with repeated references spelled out, and how deeply it nests."""
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return _OBJECT_BYTES + max(value.nbytes, *value.shape, 0), 0
    if isinstance(value, str | bytes):
        return _OBJECT_BYTES + len(value), 0
    if not isinstance(value, dict | list | tuple | set | frozenset | deque | np.ndarray):
        return _OBJECT_BYTES, 0
    check_nesting(depth)
    if id(value) not in known:
        items = value.values() if isinstance(value, dict) else value.flat if isinstance(value, np.ndarray) else value
        size, height = _OBJECT_BYTES, 0
        for item in items:
            item_size, item_height = (_OBJECT_BYTES, 0) if type(item) is float else _measure(item, known, depth + 1)
            size, height = size + item_size, max(height, item_height + 1)
        known[id(value)] = size, height
    check_nesting(depth + known[id(value)][1])
    return known[id(value)]
