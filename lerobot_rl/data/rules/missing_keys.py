"""What to tell someone whose file has no key that is known as its action or its observation."""

from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.recording import Recording, is_text
from lerobot_rl.data.rules.keys import role_of
from lerobot_rl.errors import DatasetError, spelled

# Too short or too common to be taken on trust: `r` may be a radius. They are only suggested.
_LIKELY = {
    "state": "s s_t st o x_t prev_state previous_state old_state",
    "action": "a a0 a_t at u u0 ctrl control controls cmd command",
    "reward": "r r_t",
    "next_state": "ns s_ s' sp s2 next_s s_next s_prime s_t1 o2 next_o",
    "done": "d",
}
_TARGETS = {name: target for target, names in _LIKELY.items() for name in names.split()}
_MOST_LISTED = 30


def lacks(what: str, recording: Recording) -> DatasetError:
    """`what` is "action" or "observation"."""
    names = list(recording.columns)
    listed = ", ".join(names[:_MOST_LISTED]) + (", …" if len(names) > _MOST_LISTED else "")
    sentences = [f"none of its keys ({listed}) is the {what}.", f"Say which is, as in keys={{'name': '{what}'}}."]
    if what == "action":
        sentences.append("Several keys are joined in the order given.")
        sentences.append("If it has none, action_from=state takes the next state.")
    else:
        sentences += [
            f"'{name}' holds text, not numbers or the paths of pictures beside the file."
            for name, column in recording.columns.items()
            if is_text(column) and role_of(name, ImportOptions(keys=recording.keys))[0] in ("now", "loose now")
        ]
    if likely := _likely_keys(names):
        sentences.append(f"By their names, it may need keys={likely}.")
    return DatasetError(" ".join([*sentences, f"It was read as: {recording.layout}."]))


def _likely_keys(names: list[str]) -> dict[str, str]:
    """For the roles that no key has yet. Empty unless the observation or the action is among them."""
    taken = {role_of(name, ImportOptions())[0].removeprefix("loose ") for name in names}
    keys = {}
    for name in names:
        target = _TARGETS.get(spelled(name))
        role = role_of(target, ImportOptions())[0].removeprefix("loose ") if target else None
        if target and role not in taken:
            keys[name] = target
            taken.add(str(role))
    return keys if {"state", "action"} & set(keys.values()) else {}
