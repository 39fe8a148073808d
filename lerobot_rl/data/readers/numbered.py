"""Keys that carry their episode's number: `actions_3` and `observations_3_0` in d3rlpy 2, or `episode_3_actions`."""

import re
from typing import Any

from lerobot_rl.data.readers.selection import Roles
from lerobot_rl.data.recording import shape_of
from lerobot_rl.data.rules.keys import END_FLAGS

EPISODE_WORDS = r"(?:demo|demonstration|ep|episode|traj|trajectory|rollout|trial)"
_PREFIXED = re.compile(rf"(?:{EPISODE_WORDS}[_-]?)?(\d{{1,9}})[_./-](.+)", re.IGNORECASE)
_SUFFIXED = re.compile(rf"(.*?\D)(?:[_./-]{EPISODE_WORDS})?[_./-]?(\d{{1,9}})(?:[_.](\d+|\D.*))?", re.IGNORECASE)


def split_numbered(columns: dict[str, Any], roles: Roles) -> tuple[dict[int, dict[str, Any]], dict[str, Any]] | None:
    """Each episode's columns, and the other keys. None if the numbers are not episodes', as in `action_0, action_1`."""
    episodes: dict[int, dict[str, Any]] = {}
    others = {}
    for name, column in columns.items():
        if found := _parsed(name):
            episodes.setdefault(found[0], {})[found[1]] = column
        else:
            others[name] = column
    if any(shape_of(roles.find(others, role)) for role in ("action", "now", "loose now", "reward", *END_FLAGS)):
        return None
    acting = {number: own for number, own in episodes.items() if roles.find(own, "action") is not None}
    seeing = {number for number, own in episodes.items() if roles.find(own, "now", "loose now") is not None}
    if not acting or not acting.keys() & seeing:
        return None
    # A table with a column for each dimension has only single numbers, of one length, and no reward among them.
    shapes = {shape_of(column) for own in acting.values() for column in own.values()}
    if len(shapes) == 1 and len(shapes.pop()) == 1 and roles.find(next(iter(acting.values())), "reward") is None:
        return None
    for number in episodes.keys() - acting.keys() - seeing:
        others |= {name: column for name, column in columns.items() if (_parsed(name) or (None,))[0] == number}
    return {number: episodes[number] for number in sorted(acting.keys() | seeing)}, others


def _parsed(name: str) -> tuple[int, str] | None:
    if match := _PREFIXED.fullmatch(name):
        return int(match[1]), match[2]
    if match := _SUFFIXED.fullmatch(name):
        stem = match[1].rstrip("_./-")
        return int(match[2]), f"{stem}.{match[3]}" if match[3] else stem
    return None
