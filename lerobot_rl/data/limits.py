"""Limits on what a file may claim, far above what real datasets need."""

from lerobot_rl.errors import DatasetError

MAX_NESTING = 32
MAX_COLUMNS = 20_000
MAX_DOWNLOAD_BYTES = 1 << 40

_FREE_BYTES = 1 << 29
_MAX_EXPANSION = 200


def size_limit(file_bytes: int) -> int:
    """How large a file's contents may be once decompressed, and with every repeated reference spelled out."""
    return _FREE_BYTES + _MAX_EXPANSION * file_bytes


def check_size(what: str, claimed: int, limit: int) -> None:
    if claimed > limit:
        raise DatasetError(f"{what} would take {claimed:,} bytes, over the limit of {limit:,} for a file of this size.")


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise DatasetError(f"its contents are nested more than {MAX_NESTING} deep, or contain themselves.")
