"""Read a pickle without running code from it.

No name in a pickle is ever imported or called. Arrays, tensors and containers are rebuilt by our safe constructors, an
instance of any other class becomes a dict of its fields, and a call that is made for its effect is refused.
"""

import contextlib
import gc
import io
import pickle
from collections.abc import Callable, Iterator
from typing import IO, Any, ClassVar

import numpy as np

from lerobot_rl.data.limits import check_size
from lerobot_rl.data.readers import safe_constructors
from lerobot_rl.data.readers.instances import OBJECT_BYTES, Instance, Name, measure
from lerobot_rl.data.readers.safe_constructors import SAFE_CONSTRUCTORS, DType, Storage, count_of, new_instance, text
from lerobot_rl.data.readers.small_arrays import RECONSTRUCT, SmallArrays
from lerobot_rl.errors import DatasetError

_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_RENAMED = {"numpy._core": "numpy.core", "__builtin__": "builtins", "copy_reg": "copyreg"}
_LONGEST_NAME = 200
_OPCODES_PER_CHARGE = 4096
_MEMOIZE, _BINGET, _BININT1, _STOP = pickle.MEMOIZE, pickle.BINGET, pickle.BININT1, pickle.STOP


def unpickle(file: IO[bytes], limit: int, read_storage: Callable[[str], bytes] | None = None) -> Any:
    """Everything pickled in a stream, with tensors as arrays. Several pickles in a row are returned as a list.

    `limit` bounds the bytes read, allocated and referred to. `read_storage` serves a zipped `torch.save` file.
    """
    with _no_collections():
        try:
            values = _Unpickler(file, _Budget(limit), read_storage).load_all()
        except DatasetError:
            raise
        except EOFError as error:
            raise DatasetError("the file is cut off.") from error
        except Exception as error:  # a damaged stream can break the parser or a safe constructor in any way
            raise DatasetError(f"it is not a pickle, or is damaged ({type(error).__name__}: {error!s:.80}).") from error
        value = values[0] if len(values) == 1 else values
        check_size("its contents", measure(value), limit)
    return value


@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    """Millions of new objects, none of them garbage, would set off the cycle collector again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Budget:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.spent = 0

    def spend(self, size: int) -> None:
        self.spent += size
        if self.spent > self.limit:
            self.check_room(0)

    def check_room(self, size: int) -> None:
        check_size("it is damaged or too large: it", self.spent + size, self.limit)


class _Metered(io.RawIOBase):
    """A stream that is charged for what it gives, which may be far more than a compressed file holds."""

    def __init__(self, file: Any, budget: _Budget) -> None:
        self._file, self._budget = file, budget
        self.ran_out = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._file.readinto(memoryview(buffer)[: 1 << 22])
        self._budget.spend(count)
        self.ran_out = not count
        return count


class _Unpickler(pickle._Unpickler):
    """The pure-Python unpickler, since the C one sizes its memo by what the file claims and cannot be hooked.

    Its own handlers are left to read plain values. Each that would call, hash, allocate or assign is replaced.
    """

    dispatch: ClassVar[Any] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]
    append: Callable[[Any], None]
    pop_mark: Callable[[], list[Any]]

    def __init__(self, file: IO[bytes], budget: _Budget, read_storage: Callable[[str], bytes] | None = None) -> None:
        self._source = _Metered(file, budget)
        self._file = io.BufferedReader(self._source, 1 << 14)
        super().__init__(self._file, encoding="latin1")  # Python 2 stored arrays as text
        self.read, self.readline = self._file.read, self._file.readline
        self._budget = budget
        self._read_storage = read_storage
        self._storages: dict[str, Storage] = {}
        self._unbuilt: dict[int, np.ndarray] = {}
        self._stand_ins: dict[str, Any] = SAFE_CONSTRUCTORS | {
            RECONSTRUCT: self._new_array,
            "torch.storage._load_from_bytes": self._load_storage,
            "tensordict._reductions._rebuild_tensordict_files_consolidated": self._consolidated,
        }

    def load_all(self) -> list[Any]:
        values = [self.load()]
        if type(values[0]) is int and values[0] == _TORCH_MAGIC:
            _version, _system, value, order = (self.load() for _ in range(4))
            for key in order:
                storage = self._storages[text(key)]
                storage.fill(self._take(8 + len(storage.values) * storage.stored.itemsize)[8:])
            return [value]
        while self._file.peek(1)[:64].strip():
            values.append(self.load())
        return values

    def load(self) -> Any:
        try:
            return self._run()
        except DatasetError:
            raise
        except Exception as error:
            if self._source.ran_out:  # a short read fails in whichever way its opcode does
                raise EOFError from error
            raise

    def _run(self) -> Any:
        """Three opcodes make up most of a file of many small arrays, so they are handled without a call."""
        memo: dict[int, Any] = {}
        self.memo, self.metastack, self.stack, self.proto = memo, [], [], 0  # type: ignore[var-annotated]
        self.append = self.stack.append
        read, dispatch, shortcuts = self.read, self.dispatch, SmallArrays(self._file, memo).by_function()
        while True:
            for count in range(_OPCODES_PER_CHARGE):
                opcode = read(1)
                if opcode == _MEMOIZE:
                    memo[len(memo)] = self.stack[-1]
                elif opcode == _BINGET:
                    value = memo[read(1)[0]]
                    if type(value) is Name and value.text in shortcuts:
                        value = value if (array := shortcuts[value.text]()) is None else array
                    self.stack.append(value)
                elif opcode == _BININT1:
                    self.stack.append(read(1)[0])
                elif opcode == _STOP:
                    self._budget.spend(count * OBJECT_BYTES)
                    return self.stack.pop()
                else:
                    dispatch[opcode[0]](self)
            self._budget.spend(_OPCODES_PER_CHARGE * OBJECT_BYTES)

    def _take(self, size: int) -> bytes:
        if size > 1 << 16:
            self._budget.check_room(size)
        if len(data := self.read(size)) < size:
            raise EOFError
        return data

    def _sized(self, width: int) -> bytes:
        """Bytes that follow their count."""
        return self._take(int.from_bytes(self.read(width), "little"))

    def find_class(self, module: str, name: str) -> Name:
        if self._source.ran_out and not name:
            raise EOFError
        full = f"{module[:_LONGEST_NAME]}.{name[:_LONGEST_NAME]}"
        for old, new in _RENAMED.items():
            full = full.replace(old, new)
        return Name(full)

    def get_extension(self, code: int) -> None:
        raise DatasetError("it refers to a registered extension, and loading that could run code.")

    def persistent_load(self, identity: Any) -> Storage:
        _, kind, key, _device, count = identity[:5]
        if text(key) not in self._storages:
            self._storages[key] = Storage(kind, count, self._budget.spend)
            if self._read_storage:
                self._storages[key].fill(self._read_storage(key))
        return self._storages[key]

    def _call(self, function: Any, arguments: Any) -> Any:
        if type(arguments) not in (tuple, list) or len(arguments) > 1000:
            raise TypeError("a tuple of arguments was expected")
        if type(function) is Name and (stand_in := self._stand_ins.get(function.text)):
            if stand_in != self._new_array:
                self._pay_for_copies(arguments)
            return stand_in(*arguments)
        if type(function) is Name and function.makes_a_value():
            return Instance(function.text)
        name = function.text if type(function) is Name else getattr(function, "kind", type(function).__name__)
        raise DatasetError(
            f"it refers to {name:.160}, and loading that could run code. "
            "Save the data as dicts, lists and NumPy arrays."
        )

    def _pay_for_copies(self, values: Any) -> None:
        """A few bytes can name a large value again and again, and each use may copy it."""
        for value in values:
            if type(value) is str:
                self._budget.spend(len(value))
            elif isinstance(value, tuple | list | dict):
                self._budget.spend(OBJECT_BYTES * len(value))

    def _instantiate(self, kind: Any, arguments: list[Any]) -> None:
        """For Python 2's old-style classes."""
        self.append(self._call(kind, arguments))

    def _new_array(self, *arguments: Any) -> np.ndarray:
        array = np.empty(0, np.uint8)
        self._unbuilt[id(array)] = array
        return array

    def _load_storage(self, data: bytes) -> Any:
        return _Unpickler(io.BytesIO(data), self._budget).load_all()[0]

    def _consolidated(self, about: Any, storage: Any) -> Instance:
        return safe_constructors.consolidated(about, storage, self._budget.spend)

    def _load_reduce(self) -> None:
        arguments = self.stack.pop()
        self.stack[-1] = self._call(self.stack[-1], arguments)

    def _load_newobj(self) -> None:
        if type(arguments := self.stack.pop()) is not tuple:
            raise TypeError("a tuple of arguments was expected")
        self._pay_for_copies([arguments])
        self.stack[-1] = new_instance(self.stack[-1], *arguments)

    def _load_newobj_ex(self) -> None:
        keywords = self.stack.pop()
        self._load_newobj()
        self._give_state(self.stack[-1], keywords)

    def _load_build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if self._unbuilt.pop(id(target), None) is not None:
            shape, dtype, fortran, data = state[-4:]
            data = data.encode("latin1") if type(data) is str else data
            kind, width = (list, 1) if dtype.real.hasobject else (bytes, dtype.real.itemsize)
            if type(data) is not kind or len(data) != count_of(shape) * width:
                raise ValueError("an array's shape does not match its data")
            self._budget.spend(len(data) * (OBJECT_BYTES if kind is list else 1))
            target.__setstate__((1, tuple(shape), dtype.real, fortran in (1, True), data))
        elif isinstance(target, DType):
            target.real = target.real.newbyteorder(">" if text(state[1]) == ">" else "<")
        elif isinstance(target, Instance) and target.kind.endswith("joblib.numpy_pickle.NumpyArrayWrapper"):
            self.stack[-1] = self._joblib_array(state)
        elif isinstance(target, dict | tuple):  # an OrderedDict's or a named tuple's attributes are of no use here
            self._give_state(target, state)
        else:
            raise ValueError("state was given to something that takes none")

    def _give_state(self, target: Any, state: Any) -> None:
        if isinstance(target, Instance):
            self._pay_for_copies(state[:2] if type(state) is tuple else [state])
            target.take(state)
            self._pay_for_copies([target])

    def _joblib_array(self, about: dict[str, Any]) -> np.ndarray:
        """`joblib.dump` puts an array's bytes in the stream, right after its description."""
        dtype, shape = about["dtype"], about["shape"]
        if dtype.real.hasobject:
            outer = self.memo, self.metastack, self.stack, self.append
            array = self.load()
            self.memo, self.metastack, self.stack, self.append = outer
            return array
        if about.get("numpy_array_alignment_bytes") is not None:
            self._sized(1)
        return safe_constructors.from_buffer(
            self._take(count_of(shape) * dtype.real.itemsize), dtype, shape, about["order"]
        )

    def _set_items(self, items: list[Any]) -> None:
        if not isinstance(target := self.stack[-1], dict):
            raise TypeError("items were given to something that takes none")
        for key, value in zip(items[::2], items[1::2], strict=True):
            target[key if type(key) is str else self._hashable(key, len(target))] = value

    def _hashable(self, key: Any, place: int) -> Any:
        """Other keys become text: hashing a deep tuple would crash, and chosen tuples or large ints all collide."""
        if type(key) is bytes or (isinstance(key, int) and abs(key) < 2**60):
            return key
        check_size("a key", size := measure(key), 1 << 16)
        self._budget.spend(OBJECT_BYTES * size)
        return f"{key.kind} {place}" if isinstance(key, Instance) else str(key)

    def _load_setitem(self) -> None:
        value, key = self.stack.pop(), self.stack.pop()
        self._set_items([key, value])

    def _load_dict(self) -> None:
        items = self.pop_mark()
        self.append({})
        self._set_items(items)

    def _extend(self, items: list[Any]) -> None:
        target = self.stack[-1]
        if type(target := target.setdefault("items", []) if isinstance(target, Instance) else target) is not list:
            raise TypeError("items were given to something that takes none")
        target += items

    def _load_put(self) -> None:
        self.memo[int(self.readline()[:10])] = self.stack[-1]

    def _load_frozenset(self) -> None:
        items = self.pop_mark()
        self.append(items)


def _pushing(width: int, convert: Callable[[bytes], Any] = bytes) -> Callable[[_Unpickler], None]:
    return lambda self: self.append(convert(self._sized(width)))


def _utf8(data: bytes) -> str:
    return str(data, "utf-8", "surrogatepass")


_HANDLERS: dict[bytes, Callable[[_Unpickler], Any]] = {
    pickle.FRAME: lambda self: self.read(8),  # frames only help a reader that has no buffer
    pickle.REDUCE: _Unpickler._load_reduce,
    pickle.NEWOBJ: _Unpickler._load_newobj,
    pickle.NEWOBJ_EX: _Unpickler._load_newobj_ex,
    pickle.BUILD: _Unpickler._load_build,
    pickle.PUT: _Unpickler._load_put,
    pickle.DICT: _Unpickler._load_dict,
    pickle.SETITEM: _Unpickler._load_setitem,
    pickle.SETITEMS: lambda self: self._set_items(self.pop_mark()),
    pickle.APPEND: lambda self: self._extend([self.stack.pop()]),
    pickle.APPENDS: lambda self: self._extend(self.pop_mark()),
    # Sets are read as lists, so that nothing in them is hashed.
    pickle.EMPTY_SET: lambda self: self.append([]),
    pickle.ADDITEMS: lambda self: self._extend(self.pop_mark()),
    pickle.FROZENSET: _Unpickler._load_frozenset,
    pickle.READONLY_BUFFER: lambda self: None,
    pickle.BINBYTES: _pushing(4),
    pickle.BINBYTES8: _pushing(8),
    pickle.BYTEARRAY8: _pushing(8),
    pickle.BINUNICODE: _pushing(4, _utf8),
    pickle.BINUNICODE8: _pushing(8, _utf8),
    pickle.BINSTRING: _pushing(4, lambda data: data.decode("latin1")),
    pickle.LONG4: _pushing(4, lambda data: int.from_bytes(data, "little", signed=True)),
}
_Unpickler.dispatch.update({opcode[0]: handler for opcode, handler in _HANDLERS.items()})
