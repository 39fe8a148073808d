"""Which of a recording's keys means what."""

import functools

from lerobot_rl.data.options import ImportOptions
from lerobot_rl.errors import DatasetError
from lerobot_rl.observations import observation_name, spell

_OBSERVATION = {"observation", "observations", "obs", "ob"}
# These count as the observation only if nothing above does: beside `obs`, robomimic's `states` is the simulator's.
_LOOSE_OBSERVATION = {"state", "states", "image", "images", "pixels", "rgb", "agent_pos", "environment_state"}
_INFO = {"info", "infos", "env_info", "env_infos", "complementary_info"}
SPELLINGS = {
    "action": "action actions act acts ac acs",
    "reward": "reward rewards rew rews",
    "done": "done dones dones_float is_last",
    "terminal": "terminal terminals",  # a true terminal in some files, any end in others
    "terminated": "terminated terminateds termination terminations is_terminal",
    "truncated": "truncated truncateds truncation truncations timeout timeouts time_limit_truncated",
    "mask": "mask masks not_done not_dones",
    "success": "success successes is_success succeed",
    "intervention": "intervention interventions is_intervention",
    "human_action": "intervene_action",
    "episode": "episode episode_index episode_id episode_ids traj_id traj_ids",
    "first": "is_first episode_start episode_starts",
    "countdown": "episode_index_backwards",
}
_ROLES = {spelling: role for role, spellings in SPELLINGS.items() for spelling in spellings.split()}
FROM_INFO = {"truncated", "success", "intervention", "human_action"}
END_FLAGS = ("done", "terminal", "terminated", "truncated", "mask", "countdown")

_spell = functools.lru_cache(4096)(spell)  # each of many episodes has the same keys


def mapped(name: str, options: ImportOptions) -> tuple[tuple[str, ...], bool]:
    """A key's parts after `keys=`, which are none if it is dropped, and whether `keys=` named it."""
    path = _spell(name)
    for source, target in sorted((options.keys or {}).items(), key=lambda item: -len(item[0])):
        if path[: len(prefix := _spell(source))] == prefix:
            return () if target is None else _spell(target) + path[len(prefix) :], True
    return path, False


def role_of(name: str, options: ImportOptions) -> tuple[str, tuple[str, ...]]:
    """A key's role and, within an observation, its path.

    "extra" keeps a key under the name that the user gave it. "other now" and "other next" mean nothing by their names.
    """
    path, renamed = mapped(name, options)
    if not path:
        return "dropped", ()
    first, rest = path[0], path[1:]
    if first in _INFO and _ROLES.get("_".join(rest)) in FROM_INFO:
        return "info " + _ROLES["_".join(rest)], ()
    later = first.removeprefix("next_").removeprefix("new_").removesuffix("_next") != first
    first = first.removeprefix("next_").removeprefix("new_").removesuffix("_next")
    if first == "next" and rest:
        later, first, rest = True, rest[0], rest[1:]
    if later and first in _OBSERVATION and rest in (("reward",), ("done",), ("success",)):  # early LeRobot memmaps
        first, rest = rest[0], ()
    if first in _OBSERVATION:
        return "next" if later else "now", rest
    if first in _LOOSE_OBSERVATION:
        return "loose next" if later else "loose now", (first, *rest)
    if first in _ROLES and not rest and not (later and _ROLES[first] == "action"):
        return ("next " if later else "") + _ROLES[first], ()
    return ("extra", path) if renamed else ("other next" if later else "other now", (first, *rest))


def is_info(path: tuple[str, ...]) -> bool:
    return path[0] in _INFO


def camera_name(name: str) -> str:
    """A camera may be chosen by our name for it, or by the file's whole key."""
    path = spell(name)
    return observation_name(path[1:] if len(path) > 1 and path[0] in _OBSERVATION else path, (3, 8, 8))


def wants_camera(name: str, options: ImportOptions) -> bool:
    return options.cameras is None or camera_name(name) in map(camera_name, options.cameras)


def clash(first: str, second: str) -> DatasetError:
    return DatasetError(f"'{first}' and '{second}' mean the same. Leave one out, as in keys={{'{second}': None}}.")
