"""Which of a table's columns are the dimensions of one vector: by their numbers, by their names, or as `keys=` says."""

import collections
import dataclasses
import enum
import fnmatch
import functools
import re
from collections.abc import Mapping, Sequence

from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.recording import NoStepsError
from lerobot_rl.data.rules.keys import mapped, role_of
from lerobot_rl.errors import DatasetError, spelled
from lerobot_rl.spec.names import natural_order
from lerobot_rl.spec.observations import spell

_NO_OPTIONS = ImportOptions()
_VECTOR_ROLES = {"action", "now", "next", "loose now", "loose next", "goal now", "goal next"}
_UNIT = re.compile(r"\s*[\[(](?!\d+[\])])[^\[\]()]*[\])]$")
_LAST_NUMBER = re.compile(r"(.*?)[\s_./-]*[\[(]?(\d{1,9})[\])]?(\D*)", re.DOTALL)
_BRACKETS = re.compile(r"(\[[^\]]*\])")
_NUMBER_RANGE = re.compile(r"\[(\d{1,4})-(\d{1,4})\]")
_AT_THE_NEXT_STEP = re.compile(r"(?:(?<=state)|(?<=obs)|(?<=observation))(_(tp1|t\+1|prime|after)|')(?![a-z])")
_AT_THIS_STEP = re.compile(r"(?:(?<=state)|(?<=obs)|(?<=observation))_(t|before)(?=_)")
_EARLIER = re.compile(r"(prev|previous|last|old)_(state|obs|observation)")
_NEXT_FORMS = ("next_{}", "{}_next", "new_{}", "{}_new", "{}'", "{}_prime")
_PART_OF_ACTION = re.compile(r"action\.\d+")
# After "action_" or "state_", these words say something about the vector, and are no dimension of it.
_ABOUT = (
    "count dim entropy id idx index is label logit logits logp logprob logprobs mask mean name noise norm prob probs "
    "repeat source stamp std time timestamp type valid value values confidence logstd loss mu penalty sigma variance"
)
# And these name another version of it.
_VERSIONS = "agent best clipped expert human last noisy old optimal policy pred predicted prev previous random raw"
_NO_DIMENSION = {*_ABOUT.split(), *_VERSIONS.split()}
_GRIPPERS = {"grip", "gripper", "hand", "jaw"}
_LONGEST_NAME = 200


class Holds(enum.Enum):
    """What a column has in each row."""

    NUMBER = enum.auto()
    LIST = enum.auto()
    WORDS = enum.auto()
    OTHER = enum.auto()


@dataclasses.dataclass
class Vector:
    key: str  # under which the import's rules see it
    members: list[str]  # the table's columns, in order

    def labels(self) -> list[str]:
        """The columns' names, but without a parent: "action.elbow.pos" is "elbow.pos"."""
        parent = re.compile(re.escape(self.key) + r"[./](?=\D)", re.IGNORECASE)
        return [parent.sub("", member, count=1) for member in self.members]


def find_vectors(columns: Mapping[str, Holds], options: ImportOptions) -> tuple[list[Vector], dict[str, str | None]]:
    """The vectors, and `keys=` as it applies once they are joined."""
    names = list(columns)
    keys = dict(options.keys or {})
    chosen = _as_asked(names, keys)
    taken = {member for vector in chosen for member in vector.members} | {name for name in names if name in keys}
    spellings = set(map(spell, [*keys, *(options.action_from or ())]))
    free = {
        name: holds
        for name, holds in columns.items()
        if name not in taken and spell(name) not in spellings and len(name) <= _LONGEST_NAME
    }
    numbered = _numbered(free, names, spellings)
    asked = [vector for vector in numbered if spell(vector.key) in spellings]
    taken = {member for vector in asked for member in vector.members}
    named = _named({name: holds for name, holds in free.items() if name not in taken}, names, numbered)
    taken = {member for vector in named for member in vector.members}
    found = named + [vector for vector in numbered if taken.isdisjoint(vector.members)]
    return _with_next(_by_target(chosen + found, names, keys), names, keys), keys


def check_which_state_came_first(names: Sequence[str], options: ImportOptions) -> None:
    """In `prev_state, action, state`, the action was probably taken from the first. Or that may be only history."""
    stems = [_stem(name) or name for name in names]
    roles = [role_of(stem, options)[0].removeprefix("loose ") for stem in stems]
    earlier = [stem for stem in stems if _EARLIER.fullmatch(spelled(stem)) and not mapped(stem, options)[1]]
    if not earlier or "next" in roles or not {"action", "now"} <= set(roles):
        return
    if stems.index(earlier[0]) < roles.index("action") < roles.index("now"):
        later = stems[roles.index("now")]
        raise DatasetError(
            f"its action lies between '{earlier[0]}' and '{later}'. If it led from one to the other, pass keys="
            f"{{'{earlier[0]}': 'state', '{later}': 'next_state'}}; if it follows both, keys={{'{earlier[0]}': None}}."
        )


def _as_asked(names: Sequence[str], keys: dict[str, str | None]) -> list[Vector]:
    """For each pattern in `keys`, such as "joint*_pos", the columns that it matches."""
    vectors = []
    for pattern in [key for key in keys if re.search(r"[*?\[]", key) and key not in names]:
        members = [name for name in _matching(pattern, names) if name not in keys]
        if not members:
            raise NoStepsError(f"none of its columns ({', '.join(names):.300}) matches '{pattern}', which keys= names.")
        if keys[pattern] is None:
            del keys[pattern]
            keys |= dict.fromkeys(members)
        else:
            vectors.append(Vector(pattern, in_numeric_order(members)))
    return vectors


def _matching(pattern: str, names: Sequence[str]) -> list[str]:
    """As a shell would, in any spelling; but `[8-11]` is those four numbers."""
    pieces = _BRACKETS.split(pattern)
    pieces[::2] = map(spelled, pieces[::2])
    patterns = ["".join(pieces).lower()]
    if numbers := _NUMBER_RANGE.search(patterns[0]):
        before, _, after = patterns[0].partition(numbers[0])
        digits = len(numbers[1]) if numbers[1].startswith("0") else 1
        patterns = [f"{before}{number:0{digits}}{after}" for number in range(int(numbers[1]), int(numbers[2]) + 1)]
    matches = re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)").match
    return [name for name in names if matches(spelled(name))]


def _numbered(free: dict[str, Holds], names: Sequence[str], asked: set[tuple[str, ...]]) -> list[Vector]:
    """Such as `q1, q2`, `state[0], state[1]` or `joint_1_pos, joint_2_pos`."""
    families: dict[str, list[str]] = {}
    stems: dict[tuple[str, ...], str] = {}
    for name, holds in free.items():
        if holds in (Holds.NUMBER, Holds.WORDS) and (stem := _stem(name)):  # words among numbers are then refused
            families.setdefault(stems.setdefault(spell(stem), stem), []).append(name)
    in_use = set(map(spell, names))
    return [
        Vector(stem, sorted(members, key=lambda name: natural_order(spelled(name))))
        for stem, members in families.items()
        if Holds.NUMBER in map(free.get, members)
        if spell(stem) not in in_use and (len(members) > 1 or _is_vector(stem) or spell(stem) in asked)
    ]


@functools.lru_cache(4096)
def _stem(name: str) -> str | None:
    match = _LAST_NUMBER.fullmatch(_UNIT.sub("", name))
    return (match[1] + match[3]).strip("_./ ") if match else None


def _named(free: dict[str, Holds], names: Sequence[str], numbered: list[Vector]) -> list[Vector]:
    """Such as `state_x, state_y`, `action.elbow, action.wrist` or `elbow_action, wrist_action`."""
    stems = {member: vector.key for vector in numbered for member in vector.members}
    families: dict[str, dict[str, str]] = {}  # each member with the rest of its name
    for name, holds in free.items():
        is_own_key = "." in stems.get(name, "") and role_of(stems[name], _NO_OPTIONS)[0] in ("now", "next")
        may_join = holds is Holds.NUMBER or name in stems or (holds is Holds.LIST and "." not in name)
        if may_join and not is_own_key and (found := _split_role(name)):
            families.setdefault(found[0], {})[name] = found[1]
    _keep_likely_suffixes(families, names)

    # A vector is not joined beside a column of its own name, or beside arrays under that name.
    in_use = set(map(spell, names)) | {spell(name)[:-1] for name in names if free.get(name) is not Holds.NUMBER}
    vectors = {
        stem: Vector(stem, in_numeric_order(list(members)))
        for stem, members in families.items()
        if Holds.NUMBER in map(free.get, members)
        if spell(stem) not in in_use and (len(members) > 1 or "." not in next(iter(members)))
    }
    for stem, later in vectors.items():  # a next observation takes the order of the observation
        if stem.startswith("next_") and (now := vectors.get(stem.removeprefix("next_"))):
            by_rest = {rest: name for name, rest in families[stem].items()}
            order = [families[now.key][name] for name in now.members]
            if sorted(order) != sorted(by_rest):
                raise DatasetError(f"its columns {now.members} and {later.members} should have the same dimensions.")
            later.members = [by_rest[rest] for rest in order]
    return list(vectors.values())


def _keep_likely_suffixes(families: dict[str, dict[str, str]], names: Sequence[str]) -> None:
    """`elbow_action` is a dimension if the table has another `elbow`; `greedy_action` or `game_state` is none."""
    uses = collections.Counter(rest for members in families.values() for rest in members.values())
    uses.update(map(spelled, names))
    for stem, members in families.items():
        for name, rest in list(members.items()):
            is_suffix = spelled(name).endswith(f"_{stem}")
            if is_suffix and uses[rest] < 2 and _GRIPPERS.isdisjoint(rest.split("_")):
                del members[name]


@functools.lru_cache(4096)  # the files of a folder have the same columns
def _split_role(name: str) -> tuple[str, str] | None:
    """The vector that a name begins or ends with, and the rest of the name."""
    plain = _AT_THIS_STEP.sub("", _AT_THE_NEXT_STEP.sub("_next", spelled(_UNIT.sub("", name))))
    words = re.findall(r"[^\W\d_]+|\d+", plain)
    is_next = "next" in words or words[:1] == ["new"]
    words = [word for place, word in enumerate(words) if word != "next" and (place or word != "new")]
    parent = ".".join(spell(plain)[:2])
    candidates = [(parent, words[2:])] if parent.endswith(".state") else []
    candidates += [
        ("_".join(words[:2]), words[2:]),
        ("_".join(words[:1]), words[1:]),
        ("_".join(words[-1:]), words[:-1]),
    ]
    for place, (stem, rest) in enumerate(candidates):
        is_suffix = place == len(candidates) - 1
        if not rest or not _is_vector(stem) or not _NO_DIMENSION.isdisjoint(rest):
            continue
        if is_suffix and stem not in ("action", "obs", "state"):
            continue
        return f"next_{stem}" if is_next else stem, "_".join(rest)
    return None


def _is_vector(stem: str) -> bool:
    role, path = role_of(stem, _NO_OPTIONS)
    is_picture = bool({"image", "images", "pixels", "rgb"} & set(path))
    return role in _VECTOR_ROLES and not is_picture and len(path) <= 1 and (role != "action" or not path)


def in_numeric_order(members: list[str]) -> list[str]:
    """As the table has them, but with each numbered family in order within the places that it takes."""
    families: dict[str, list[str]] = {}
    for name in sorted(members, key=lambda name: natural_order(spelled(name)), reverse=True):
        families.setdefault(re.sub(r"\d+", "0", spelled(name)), []).append(name)
    return [families[re.sub(r"\d+", "0", spelled(name))].pop() for name in members]


def _by_target(vectors: list[Vector], names: Sequence[str], keys: dict[str, str | None]) -> list[Vector]:
    """With all that `keys` sends to one place joined, in the order written. Updates `keys`."""
    parts = {spell(name): Vector(name, [name]) for name in names} | {spell(vector.key): vector for vector in vectors}
    for target, sources in sources_by_target(keys).items():
        if len(sources) > 1 and all(spell(source) in parts for source in sources):
            joined = [parts[spell(source)] for source in sources]
            vectors = [vector for vector in vectors if vector not in joined]
            vectors.append(Vector(" + ".join(sources), [member for part in joined for member in part.members]))
            for source in sources:
                del keys[source]
            keys[vectors[-1].key] = target
    return vectors


def _with_next(vectors: list[Vector], names: Sequence[str], keys: dict[str, str | None]) -> list[Vector]:
    """Where `keys` makes an observation of `x` and `y`, `next_x` and `next_y` are the next one. Updates `keys`."""
    roles = {source: role_of(target, _NO_OPTIONS)[0] for source, target in keys.items() if target}
    if not {"now", "loose now"} & set(roles.values()) or {"next", "loose next"} & set(roles.values()):
        return vectors
    members = {spell(name): [name] for name in names} | {spell(vector.key): vector.members for vector in vectors}
    free = {spelled(name): name for name in names if name not in keys}
    following = {}
    for source in [source for source, role in roles.items() if role in ("now", "loose now")]:
        own = members.get(spell(source), [])
        candidates = [[free.get(form.format(spelled(name)), "") for name in own] for form in _NEXT_FORMS]
        later = next(filter(all, candidates), None)
        if not later or not set(later).isdisjoint(own):
            return vectors
        following[f"next_{keys[source]}"] = later
    for target, later in following.items():
        vectors = [vector for vector in vectors if set(later).isdisjoint(vector.members)]
        if len(later) > 1:
            vectors.append(Vector(target, later))
        keys[target if len(later) > 1 else later[0]] = target
    return vectors


def sources_by_target(keys: dict[str, str | None]) -> dict[str, list[str]]:
    """In the order written. The parts that `ImportOptions` has numbered are one action again."""
    sources: dict[str, list[str]] = {}
    for source, target in keys.items():
        if target is not None:
            sources.setdefault("action" if _PART_OF_ACTION.fullmatch(target) else target, []).append(source)
    return sources
