"""What the unpickler calls in place of NumPy's, torch's and Python's constructors.

Each checks its arguments, because the real ones can be made to allocate without bound or to follow a made-up pointer.
"""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from lerobot_rl.data.limits import check_nesting
from lerobot_rl.data.readers.instances import Instance, Name
from lerobot_rl.errors import DatasetError

_STORAGES = {
    "torch.BoolStorage": "?",
    "torch.ByteStorage": "u1",
    "torch.CharStorage": "i1",
    "torch.ShortStorage": "<i2",
    "torch.IntStorage": "<i4",
    "torch.LongStorage": "<i8",
    "torch.HalfStorage": "<f2",
    "torch.BFloat16Storage": "<u2",
    "torch.FloatStorage": "<f4",
    "torch.DoubleStorage": "<f8",
    "torch.storage.UntypedStorage": "u1",
}


class DType:
    """Numbers, text or objects; dates become their ticks. NumPy's own would let a pickle set its size and flags."""

    def __init__(self, code: str, *flags: Any) -> None:
        if not re.fullmatch(r"[biufcOMm]\d{1,2}|[SU]\d{1,6}", text(code)):
            raise DatasetError(f"it holds an array of dtype '{code:.20}', which is not read.")
        self.real = np.dtype({"O": "O", "M": "i8", "m": "i8"}.get(code[0], code))


class Storage:
    """A tensor's memory. In the older format it is filled after the tensors that view it are made."""

    def __init__(self, kind: Name, count: int, spend: Callable[[int], None]) -> None:
        self.stored = np.dtype(_STORAGES[kind.text])
        dtype = np.dtype(np.float32) if "BFloat16" in kind.text else self.stored
        spend(count_of((count,)) * dtype.itemsize)
        self.values = np.zeros(count, dtype)

    def fill(self, data: bytes) -> None:
        values = np.frombuffer(data, self.stored, len(self.values))
        # A bfloat16 is the upper half of a float32.
        self.values[:] = values if self.stored == self.values.dtype else (values.astype(np.uint32) << 16).view("f4")


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("text was expected")
    return value


def count_of(shape: Any) -> int:
    if len(shape) > 32:
        raise ValueError("an array has an impossible shape")
    for side in shape:
        if type(side) is not int or not 0 <= side < 2**40:
            raise ValueError("an array has an impossible shape")
    return math.prod(shape)


def from_buffer(data: Any, dtype: DType, shape: Any, order: Any, axes: Any = None) -> np.ndarray:
    count_of(shape)
    if not isinstance(data, bytes):
        raise TypeError("bytes were expected")
    values = np.frombuffer(data, dtype.real)
    return values.reshape(shape).transpose(axes) if axes else values.reshape(shape, order=text(order))  # type: ignore[call-overload]


def _scalar(dtype: DType, data: bytes | str = b"") -> Any:
    return from_buffer(_bytes(data), dtype, (), "C")[()] if dtype.real.itemsize else ""


def _tensor(storage: Storage, offset: int, shape: Any, strides: Any, *ignored: Any) -> np.ndarray:
    return _view(storage.values, offset, shape, strides)


def _view(values: np.ndarray, offset: int, shape: Any, strides: Any) -> np.ndarray:
    count_of(strides), count_of((offset,))
    if not count_of(shape):
        return np.empty(shape, values.dtype)
    # Given a buffer, the constructor checks that the strides stay within it.
    return np.ndarray(shape, values.dtype, values, offset * values.itemsize, [s * values.itemsize for s in strides])


def torch_dtype(name: str) -> np.dtype:
    if not re.fullmatch(r"torch\.(bool|u?int(8|16|32|64)|float(16|32|64))", text(name)):
        raise DatasetError(f"it holds a tensor of dtype {name:.30}, which is not read.")
    return np.dtype(name.removeprefix("torch."))


def _untyped_tensor(storage: Storage, offset: int, shape: Any, strides: Any, *more: Any) -> np.ndarray:
    """Dtypes that came to torch later, such as uint64, are saved as bytes with the dtype beside them."""
    return _view(storage.values.view(torch_dtype(more[2].text)), offset, shape, strides)


def _tensor_subclass(rebuild: Name, kind: Any, arguments: Any, state: Any) -> np.ndarray:
    return (_untyped_tensor if rebuild.text.endswith("_v3") else _tensor)(*arguments)


def _jax_array(new_array: Any, arguments: Any, state: Any, *ignored: Any) -> np.ndarray:
    shape, dtype, fortran, data = state[-4:]
    return from_buffer(data, dtype, shape, "F" if fortran is True else "C")


def _tensordict(kind: Name, state: Any) -> Instance:
    tensordict = Instance(kind.text)
    tensordict.take(state)
    return tensordict


def consolidated(about: dict[str, Any], storage: np.ndarray, spend: Callable[[int], None], depth: int = 0) -> Instance:
    """A TensorDict whose tensors all lie in one array of bytes."""
    check_nesting(depth)
    spend(256 * (len(about) + len(about["leaves"])))
    if storage.dtype != np.uint8 or storage.strides != (1,):
        raise TypeError("bytes were expected")
    tensordict = _tensordict(Name("tensordict.TensorDict"), {"_batch_size": about["cls_metadata"].get("batch_size")})
    for key, (dtype, shape, start, *_) in about["leaves"].items():
        size = count_of(shape) * torch_dtype(dtype).itemsize
        tensordict[key] = storage[start:][:size].view(torch_dtype(dtype)).reshape(shape)
    for key, nested in about.items():
        if isinstance(nested, dict) and "leaves" in nested:
            tensordict[key] = consolidated(nested, storage, spend, depth + 1)
    return tensordict


def _sequence(items: Any = (), *ignored: Any) -> list[Any]:
    if not isinstance(items, list | tuple):
        raise TypeError("a list was expected")
    return items if isinstance(items, list) else list(items)


def _mapping(pairs: Any = ()) -> dict[str, Any]:
    return {text(key): value for key, value in _sequence(pairs)}


def _bytes(data: Any = b"", encoding: Any = None) -> bytes:
    return data if isinstance(data, bytes) else text(data).encode("latin1")


def new_instance(kind: Name, *arguments: Any) -> Any:
    """What `kind.__new__` would make. A named tuple is pickled without its names, so it is a plain one."""
    if not isinstance(kind, Name):
        raise TypeError("a class was expected")
    return arguments if len(arguments) > 1 else Instance(kind.text)


def _reconstructed(kind: Name, base: Name, contents: Any) -> Any:
    """An instance in protocols 0 and 1, with the contents of the builtin type that its class derives from."""
    if isinstance(contents, tuple):
        return contents
    instance = new_instance(kind)
    instance.take({"items": contents} if isinstance(contents, list) else contents)
    return instance


SAFE_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "numpy.dtype": DType,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": from_buffer,
    "jax._src.array._reconstruct_array": _jax_array,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _untyped_tensor,
    "torch._tensor._rebuild_from_type_v2": _tensor_subclass,
    "torch._utils._rebuild_parameter": lambda data, *ignored: data,
    "tensordict._reductions._make_td": _tensordict,
    "copyreg._reconstructor": _reconstructed,
    "copyreg.__newobj__": new_instance,
    "collections.defaultdict": lambda *factory: {},
    **dict.fromkeys(["builtins.dict", "collections.OrderedDict"], _mapping),
    **dict.fromkeys(["collections.deque", "torch.Size"], _sequence),
    **dict.fromkeys(["builtins.list", "builtins.tuple", "builtins.set", "builtins.frozenset"], _sequence),
    **dict.fromkeys(["builtins.bytes", "builtins.bytearray", "_codecs.encode"], _bytes),
}
