"""Sound files that are not read: what each is, and the way forward."""

import re
from pathlib import Path

from lerobot_rl.data.recording import LFS_POINTER
from lerobot_rl.errors import DatasetError

_OWN_READER = "Save its steps as a dict of arrays, or teach the import the format with register_reader."
_KINDS = {
    rb"#ROSBAG|\x89MCAP|SQLite format": "a compressed ROS bag. Unpack it first.",
    rb"MATLAB": f"a MATLAB file. {_OWN_READER}",
    rb"....ftyp|\x1aE\xdf\xa3|RIFF": "a video, which has no actions. Name the dataset that it belongs to.",
    rb"\x89PNG|\xff\xd8\xff": "an image, which has no actions. Name the dataset that it belongs to.",
    rb"\x28\xb5\x2f\xfd|\x04\x22\x4d\x18|7z\xbc\xaf|Rar!": "a Zstandard, LZ4, 7-Zip or RAR archive. Unpack it first.",
    rb".{257}ustar": "a tar archive. Unpack it first.",
    rb".{4}\x00{4}\{\"": f"a safetensors file. {_OWN_READER}",
}
_LONGEST_POINTER = 200


def check_not_foreign(start: bytes) -> None:
    """`start` is the first 512 bytes of a file, once it is decompressed."""
    for pattern, kind in _KINDS.items():
        if re.match(pattern, start, re.DOTALL):
            raise DatasetError(f"it is {kind}")
    if is_text(start):
        raise DatasetError("it is compressed text. Unpack it, or gzip it with a name such as .csv.gz or .jsonl.gz.")


def is_text(start: bytes) -> bool:
    """Whether a file's first bytes are text, other than that of an old pickle."""
    is_printable = not re.search(rb"[\x00-\x08\x0e-\x1f]", start) and not start.startswith(b"\x80")
    is_old_pickle = re.match(rb"[(\]})]+[dlp(\]}qcVSIF]|c[\w.]+\n\w+\n|[NIFLVS].*\n(p0\n)?\.", start)
    return is_printable and not is_old_pickle


def check_no_pointers(folder: Path) -> None:
    if pointer := next(filter(is_pointer, folder.rglob("*")), None):
        raise DatasetError(f"{pointer}: it is a Git LFS pointer, not the data. Run `git lfs pull`.")


def is_pointer(path: Path) -> bool:
    return path.is_file() and path.stat().st_size < _LONGEST_POINTER and path.read_bytes().startswith(LFS_POINTER)
