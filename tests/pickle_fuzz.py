"""A seeded fuzz of the unpickler and of all that reads its result. A longer run: python -m tests.pickle_fuzz 50000"""

import codecs
import collections
import contextlib
import dataclasses
import enum
import io
import pickle
import pickletools
import signal
import struct
import sys
import traceback
import tracemalloc
import warnings

import numpy as np
import PIL.Image
import torch
from tensordict import TensorDict

from lerobot_rl.data.options import ImportOptions, Report
from lerobot_rl.data.readers.structures import recordings_in
from lerobot_rl.data.readers.unpickle import unpickle
from lerobot_rl.data.rules.importer import Importer
from lerobot_rl.errors import LeRobotRLError
from tests.layouts import flat

LIMIT = 1 << 20
calls = []


class Tripwire:
    """Notes each way in which a real unpickler would run it."""

    def __new__(cls, *arguments):
        calls.append("new")
        return super().__new__(cls)

    def __setstate__(self, state):
        calls.append("setstate")


def tripwire(*arguments):
    calls.append("call")


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass(slots=True)
class Slotted:
    obs: np.ndarray
    acts: np.ndarray


Transition = collections.namedtuple("Transition", "state action reward next_state done")

NAMES = [
    *((__name__, name) for name in ("Tripwire", "tripwire", "Mode")),
    *(("colorsys", "rgb_to_hsv"), ("tabnanny", "NannyNag"), ("posix", "getpid"), ("builtins", "getattr")),
    *(("builtins", name) for name in ("list", "dict", "set", "bytearray", "tuple", "range", "object")),
    *(("collections", name) for name in ("OrderedDict", "deque", "defaultdict")),
    *(("numpy", "ndarray"), ("numpy", "dtype"), ("numpy._core.numeric", "_frombuffer"), ("_codecs", "encode")),
    *(("numpy._core.multiarray", "_reconstruct"), ("numpy._core.multiarray", "scalar"), ("torch", "FloatStorage")),
    *(("copyreg", "_reconstructor"), ("copyreg", "__newobj__"), ("tensordict._reductions", "_make_td")),
    *(("torch.storage", "_load_from_bytes"), ("torch._utils", "_rebuild_tensor_v2")),
    ("joblib.numpy_pickle", "NumpyArrayWrapper"),
]
BARE_OPCODES = [opcode.code.encode("latin1") for opcode in pickletools.opcodes if opcode.arg is None]


def sound_pickles():
    """Each as its list of opcodes with their arguments."""
    ring, table = Tripwire(), flat(4)
    vars(ring).update({key: np.stack([column] * 2, 1) for key, column in table.items()})
    vars(ring).update(pos=2, full=True, n_envs=2, mode=Mode.FAST, owner=ring, device=torch.device("cpu"))
    vector = Tripwire()
    vars(vector).update(_meta=table, _offset=np.array([0, 2]), _lengths=np.array([2, 1]), last_index=np.array([0, 2]))
    order = ("observations", "actions", "rewards", "next_observations", "dones")
    values = [
        ring,
        vector,
        [Slotted(table["observations"], table["actions"][:-1])] * 33,
        [flat(2, task="lift", success=True), flat(3, task=3, success=False)],
        collections.deque(map(Transition, *(table[key] for key in order))),
        TensorDict(table, [4]),
    ]
    for value in values:
        for protocol in (2, 4, 5):
            content = pickle.dumps(value, protocol)
            starts = [start for _, _, start in pickletools.genops(content)]
            yield [content[start:stop] for start, stop in zip(starts, [*starts[1:], None], strict=True)]


def mutated(random, originals):
    def pick(items):
        return items[random.integers(len(items))]

    opcodes = list(pick(originals))
    for _ in range(pick([1, 1, 1, 2, 4])):
        place, span = random.integers(len(opcodes)), random.integers(1, 6)
        name = b"c%s\n%s\n" % tuple(part.encode() for part in pick(NAMES))
        number = pick([0, 1, 2, 5, -1, 2**31 - 1, 2**40, 2**63 - 1])
        opcodes[place : place + pick([0, 1, 1])] = pick(
            [
                [],
                [pick(BARE_OPCODES)],
                [name],
                [name, pick([b")R", b")\x81", b"h\x03\x85R", b")\x81}b"]), pick([b"", b"0"])],
                [b"\x8a\x08" + struct.pack("<q", number)],
                [pick([b"B", b"X", b"r", b"j", b"\x8b", b"\x8e", b"\x96"]) + struct.pack("<q", number)],
                [b"h" + random.bytes(1)],
                [pick(pick(originals))],
                [b"2\x86" * 60],  # doubles what is on the stack, again and again
                opcodes[place : place + span] * pick([2, 300]),
                [opcodes[place][:-1] + random.bytes(1)],
            ]
        )
    return b"".join(opcodes)


def imports(content):
    """Whether it gives any episode. Only our own errors are let pass."""
    with contextlib.suppress(LeRobotRLError):
        recordings = recordings_in(unpickle(io.BytesIO(content), LIMIT), "file", "pickle", ImportOptions())
        return bool(list(Importer(lambda: recordings, ImportOptions(), Report())))
    return False


def fuzz(count, seed=0):
    """What was seen. It leaves an audit hook behind, and is killed by a case that hangs: give it a process."""
    warnings.simplefilter("ignore")
    # These import decoders of their own at their first use, which no file chooses.
    PIL.Image.init()
    codecs.lookup("raw-unicode-escape")
    originals, random = list(sound_pickles()), np.random.default_rng(seed)
    assert all(imports(b"".join(opcodes)) for opcodes in originals)  # which also makes our own lazy imports
    events, loaded, peak, crashes = [], 0, 0, []
    watched = ("import", "exec", "open", "os.", "subprocess.", "socket.", "ctypes.", "pickle.")
    calls.clear()
    sys.addaudithook(lambda event, about: events.append((event, about[:1])) if event.startswith(watched) else None)
    for case in range(count):
        content = mutated(random, originals)
        signal.setitimer(signal.ITIMER_VIRTUAL, 10)  # of CPU time, so that a busy machine does not matter
        tracemalloc.start()
        try:
            loaded += imports(content)
        except Exception as error:
            frames = traceback.walk_tb(error.__traceback__)
            places = [f"{frame.f_code.co_name}:{line}" for frame, line in frames]
            crashes.append(f"case {case}: {error!r:.100} in {' '.join(places[-3:])}")
        peak = max(peak, tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    return {"loaded": loaded, "calls": list(calls), "events": list(map(repr, events)), "crashes": crashes, "peak": peak}


if __name__ == "__main__":
    print(*fuzz(*map(int, sys.argv[1:])).items(), sep="\n")
