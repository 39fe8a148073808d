"""Which of a recording's keys means what.

Keys may be singular or plural, in any case, dotted or nested. Single letters, such as `s`, `a` and `r`, are not
trusted; the error offers the `keys=` for them. SERL's `intervene_action` becomes the action and marks an intervention,
as does being in a `demo_buffer` folder.
"""

import functools
import re

from lerobot_rl.data.options import ImportOptions
from lerobot_rl.errors import DatasetError
from lerobot_rl.spec.observations import observation_name, spell

ATTRIBUTES = "attrs"
"""The key under which a reader puts the attributes of a group."""

UMI_POSE = re.compile(r"robot(\d+)_(eef_pos|eef_rot_axis_angle|gripper_width)")
"""UMI's zarr has these for each gripper, and no action."""

_OBSERVATION = {"observation", "observations", "obs", "ob", "obses", "obss", "obs1"}
_RARER_SPELLINGS = {  # which give way to the usual one, if a file has both
    "obs": "obs_t obs_before current_obs current_observation",
    "next_obs": "obs2 obs_tp1 obs_t+1 obs' obs_prime obs_after nextobs nextobservation",
    "state": "state1 state_t state_before current_state",
    "next_state": "state2 state_tp1 state_t+1 state' state_prime state_after nextstate",
    "action": "chosen_action selected_action",
    "reward": "reward_t step_reward instant_reward immediate_reward",
    "done": "is_done",
    "terminated": "is_terminated",
    "truncated": "is_truncated",
}
_USUAL = {rare: usual for usual, spellings in _RARER_SPELLINGS.items() for rare in spellings.split()}
# These count as the observation only if nothing above does: beside `obs`, robomimic's `states` is the simulator's.
_LOOSE_OBSERVATION = {"state", "states", "image", "images", "pixels", "rgb", "agent_pos", "environment_state"}
_LOOSE_OBSERVATION |= {"vector"}  # DreamerV3's
_LAST_RESORT = {"env_state", "env_states"}  # ManiSkill saves no other observation unless it is asked to
_GOALS = {"goal", "goals", "desired_goal", "desired_goals", "achieved_goal", "achieved_goals"}
_INFO = {"info", "infos", "env_info", "env_infos", "complementary_info"}
_ABOUT = {ATTRIBUTES, "meta", "metadata", "episode_metadata"}
_STATISTICS = {"mean", "std", "min", "max", "low", "high", "count", "q01", "q99"}
_DECORATED = re.compile(r"_*(.+?)(_buf|_buffer|_mem|_memory|_list|_array)?")  # as a class may name its fields
SPELLINGS = {
    "action": "action actions act acts ac acs",
    "reward": "reward rewards rew rews",
    "done": "done dones dones_float is_last episode_terminals",
    "terminal": "terminal terminals",  # a true terminal in some files, any end in others
    "terminated": "terminated terminateds termination terminations is_terminal",
    "truncated": "truncated truncateds truncation truncations timeout timeouts time_limit_truncated",
    "mask": "mask masks not_done not_dones not_dones_no_max",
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

UNCLAIMED = ("other", "about", "last", "goal", "nested")
"""The roles of keys that may well be something else."""

_spell = functools.lru_cache(4096)(spell)  # each of many episodes has the same keys


def mapped(name: str, options: ImportOptions) -> tuple[tuple[str, ...], bool]:
    """A key's parts after `keys=`, which are none if it is dropped, and whether `keys=` named it."""
    path = _spell(name)
    for source, target in sorted((options.keys or {}).items(), key=lambda item: -len(item[0])):
        if path[: len(prefix := _spell(source))] == prefix:
            return () if target is None else _spell(target) + path[len(prefix) :], True
    return path, False


def role_of(name: str, options: ImportOptions) -> tuple[str, tuple[str, ...]]:
    """A key's role and, within an observation or an action, its path.

    "extra" keeps a key under the name that the user gave it. "other now" and "other next" mean nothing by their names.
    """
    path, renamed = mapped(name, options)
    if not path:
        return "dropped", ()
    role, within = _role_by_name(path)
    is_observation = role.removeprefix("loose ").removeprefix("last ").removeprefix("goal ") in ("now", "next")
    if is_observation and not renamed and _is_left_out(role, within, options):
        return "dropped", ()
    is_goal = role.startswith("goal") and within[0] != "goal"
    return ("extra", path) if renamed and role.startswith(UNCLAIMED) and not is_goal else (role, within)


def _is_left_out(role: str, within: tuple[str, ...], options: ImportOptions) -> bool:
    """Whether `keys=` drops the observation that this is the next one of."""
    for source, target in (options.keys or {}).items():
        if target is None and role.endswith("next") and _spell(source):
            their_role, branch = _role_by_name(_spell(source))
            if their_role == role.replace("next", "now") and branch and within[: len(branch)] == branch:
                return True
    return False


def is_dropped_by_name(ours: str, options: ImportOptions) -> bool:
    """Whether `keys=` drops an observation by the name that it would have here, as "observation.wrist"."""
    dropped = (source for source, target in (options.keys or {}).items() if target is None)
    return ("observation", ours) in map(_spell, dropped)


@functools.lru_cache(4096)
def _role_by_name(path: tuple[str, ...]) -> tuple[str, tuple[str, ...]]:
    first, rest = _undecorated(path[0]), path[1:]
    if first == "next" and rest[1:] and rest[0] in _INFO:  # TorchRL's
        first, rest = rest[0], rest[1:]
    if first in _INFO and _ROLES.get("_".join(rest)) in FROM_INFO:
        return "info " + _ROLES["_".join(rest)], ()
    if first in _INFO and rest and _is_success(rest):
        return "nested success", rest
    if first in _ABOUT and _ROLES.get("_".join(rest)) == "success":
        return "about success", ()
    if path == ("collector", "traj_ids"):
        return "episode", ()
    later = first.removeprefix("next_").removeprefix("new_").removesuffix("_next") != first
    first = first.removeprefix("next_").removeprefix("new_").removesuffix("_next")
    if first == "next" and rest:
        later, first, rest = True, rest[0], rest[1:]
    if later and first in _OBSERVATION and rest in (("reward",), ("done",), ("success",)):  # early LeRobot memmaps
        first, rest = rest[0], ()
    side = "next" if later else "now"
    if first in _OBSERVATION:
        return side, rest
    if first in _LOOSE_OBSERVATION:
        return f"loose {side}", (first, *rest)
    if first in _GOALS:
        return f"goal {side}", (first.removesuffix("s"), *rest)
    if first in _LAST_RESORT:
        return f"last {side}", (first, *rest)
    if _ROLES.get(first) == "action":
        if not later and _STATISTICS.isdisjoint(rest):
            return "action", rest
    elif first in _ROLES and not rest:
        return ("next " if later else "") + _ROLES[first], ()
    return f"other {side}", (first, *rest)


def _is_success(path: tuple[str, ...]) -> bool:
    """Within infos: `task.success`, robomimic's `is_success.task`, and Adroit's and MyoSuite's own words."""
    last = path[-2] if path[1:] and path[-1] == "task" else path[-1]
    return _ROLES.get(last) == "success" or last in ("goal_achieved", "solved", "task_success")


def _undecorated(name: str) -> str:
    bare = _DECORATED.fullmatch(name)[1]  # type: ignore[index]
    return _USUAL.get(bare, bare)


def preference(name: str, options: ImportOptions) -> int:
    """Of two keys with one role, that with the lower number has it. Equals clash."""
    first = mapped(name, options)[0][0]
    return -1 if first == "not_dones_no_max" else int(_undecorated(first) != first)


def is_info(path: tuple[str, ...]) -> bool:
    """Whether a key is among what is said about the steps, rather than one of their own."""
    return path[0] in _INFO or path[0] in _ABOUT


def is_observed(path: tuple[str, ...]) -> bool:
    return path[0] in _OBSERVATION


def camera_name(name: str) -> str:
    """A camera may be chosen by our name for it, or by the file's whole key."""
    path = spell(name)
    return observation_name(path[1:] if len(path) > 1 and path[0] in _OBSERVATION else path, (3, 8, 8))


def wants_camera(name: str, options: ImportOptions) -> bool:
    return options.cameras is None or camera_name(name) in map(camera_name, options.cameras)


def clash(first: str, second: str) -> DatasetError:
    message = f"'{first}' and '{second}' mean the same. Leave one out, as in keys={{'{second}': None}}."
    if "action" in (_role_by_name(_spell(name))[0] for name in (first, second) if _spell(name)):
        message += f" keys={{'{first}': 'action', '{second}': 'action'}} joins them in that order."
    return DatasetError(message)
