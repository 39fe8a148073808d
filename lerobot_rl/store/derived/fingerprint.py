"""A hash of what a function would compute, so that a changed one is never served the values of the old."""

import dis
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
import xxhash

_PLAIN = (str, bytes, int, float, complex, range, slice, PurePath, np.generic, torch.dtype, type(None))
_DEPTH = 12  # of references that are followed


def fingerprint(function: Callable[..., Any]) -> str:
    """Covers its code, and the constants, arrays, weights and functions that it refers to, short of other libraries.

    A name that it assigns or appends to, such as a counter, is no input. Neither is a file that it reads.
    """
    walk = _Walk(_package_of(function))
    walk.visit(function, _DEPTH)
    return walk.digest.hexdigest()


class _Walk:
    def __init__(self, package: str) -> None:
        self.digest = xxhash.xxh3_64()
        self._package = package
        self._seen: dict[int, object] = {}  # which also keeps each id in use

    def visit(self, value: Any, depth: int) -> None:
        self._note(type(value).__qualname__)
        if isinstance(value, _PLAIN):
            self._note(repr(value))
        elif depth and id(value) not in self._seen:
            self._seen[id(value)] = value
            for part in self._parts(value):
                self.visit(part, depth - 1)

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, torch.Tensor):
            yield from (value.dtype, *value.shape)
            self.digest.update(value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        elif isinstance(value, np.ndarray):
            yield from (value.dtype.str, *value.shape)
            self.digest.update(b"" if value.dtype.hasobject else value.tobytes())
        elif isinstance(value, types.CodeType):
            yield from (value.co_code, *value.co_names, *value.co_consts)
        elif isinstance(value, types.FunctionType) and self._is_followed(value):
            yield from (value.__code__, value.__defaults__, value.__kwdefaults__, *_inputs_of(value))
        elif isinstance(value, types.MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, staticmethod | classmethod | property):
            yield value.fget if isinstance(value, property) else value.__func__
        elif isinstance(value, type) and self._is_followed(value):
            yield from value.__bases__
            yield from (item for name, item in vars(value).items() if callable(item) or not name.startswith("__"))
        elif isinstance(value, type | types.ModuleType) or inspect.isroutine(value):
            yield getattr(value, "__name__", None)
        elif isinstance(value, Mapping):
            yield from (part for item in value.items() for part in item)
        elif isinstance(value, set | frozenset):
            yield from sorted(repr(item) for item in value if isinstance(item, _PLAIN))
        elif isinstance(value, list | tuple):
            yield from value
        elif isinstance(value, torch.nn.Module):
            yield from (repr(value), *map(type, value.modules()), *value.state_dict().values())
            yield {name: item for name, item in self._attributes(value).items() if isinstance(item, _PLAIN)}
        else:
            yield from (type(value), self._attributes(value))

    def _attributes(self, owner: object) -> dict[str, Any]:
        """Less those that calling it assigns, and another library's private ones, which tend to be caches."""
        kind = type(owner)
        methods = [getattr(kind, name, None) for name in ("__call__", "forward")]
        codes = [method.__code__ for method in methods if isinstance(method, types.FunctionType)]
        assigned = {each.argval for code in codes for each in _instructions(code) if each.opname == "STORE_ATTR"}
        is_foreign = not self._is_followed(kind)
        attributes = getattr(owner, "__dict__", {})
        return {
            name: item
            for name, item in attributes.items()
            if name not in assigned and not (is_foreign and name.startswith("_"))
        }

    def _is_followed(self, definition: object) -> bool:
        package = _package_of(definition)
        return package == self._package or _is_the_users(package)

    def _note(self, text: str) -> None:
        self.digest.update(text.encode(errors="backslashreplace") + b"\0")


def _inputs_of(function: types.FunctionType) -> Iterator[Any]:
    """The values of the enclosing and global names that it reads, and does not write to."""
    instructions = list(_instructions(function.__code__))
    written = set()
    for this, following in itertools.pairwise(instructions):
        is_assigned = this.opname in ("STORE_DEREF", "STORE_GLOBAL")
        is_added_to = this.opname in ("LOAD_DEREF", "LOAD_GLOBAL") and following.argval in ("append", "extend")
        if is_assigned or is_added_to:
            written.add(this.argval)
    read = {each.argval: function.__globals__.get(each.argval) for each in instructions if each.opname == "LOAD_GLOBAL"}
    read |= dict(zip(function.__code__.co_freevars, map(_contents, function.__closure__ or ()), strict=True))
    attributes = [each.argval for each in instructions if each.opname in ("LOAD_ATTR", "LOAD_METHOD")]
    for name, value in read.items():
        if name not in written:
            yield from _with_attributes(value, attributes)


def _with_attributes(value: Any, names: list[str]) -> Iterator[Any]:
    """A value and, if it is one of the user's modules, whatever it has under these names."""
    yield value
    if isinstance(value, types.ModuleType) and _is_the_users(value.__name__.partition(".")[0]):
        for position, name in enumerate(names):
            yield from _with_attributes(vars(value).get(name), names[position + 1 :])


def _is_the_users(package: str) -> bool:
    """Whether it is a script, a notebook or a file beside them, and no installed library."""
    file = getattr(sys.modules.get(package), "__file__", None)
    if package in ("__main__", "lerobot_rl") or package in sys.stdlib_module_names or file is None:
        return package == "__main__"
    return {"site-packages", "dist-packages"}.isdisjoint(PurePath(file).parts)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # its name is not bound yet
        return None


def _package_of(value: object) -> str:
    while isinstance(value, functools.partial):
        value = value.func
    return (getattr(value, "__module__", None) or "").partition(".")[0]
