"""Find the recordings in nested dicts, lists and instances, whichever container they came from."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np

from lerobot_rl.data.limits import check_nesting
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.readers import joining, tuples
from lerobot_rl.data.readers.action_tuples import with_numbered_parts
from lerobot_rl.data.readers.batches import batch_size, episode_of, is_chunk
from lerobot_rl.data.readers.instances import Instance
from lerobot_rl.data.readers.numbered import EPISODE_WORDS, split_numbered
from lerobot_rl.data.readers.rings import BATCH_SIZE, written_streams
from lerobot_rl.data.readers.selection import Roles
from lerobot_rl.data.recording import (
    NoStepsError,
    Recording,
    flatten,
    is_mapping,
    naming,
    plain,
    shape_of,
)
from lerobot_rl.data.rules.keys import ATTRIBUTES
from lerobot_rl.errors import DatasetError
from lerobot_rl.spec.names import natural_order

_NUMBERED = re.compile(rf"{EPISODE_WORDS}[_-]?\d+", re.IGNORECASE)
_EPISODE_ENDS = "meta.episode_ends"


def recordings_in(
    value: Any, source: str, container: str, options: ImportOptions, *, whole: bool = False
) -> list[Recording]:
    """With `whole`, the value is one episode unless it shows otherwise."""
    if isinstance(value, Instance):
        container = f"{container} of {value.kind}"
    with naming(source):
        return list(_Search(source, container, Roles(options)).visit(value, _Place(whole=whole)))


@dataclasses.dataclass(frozen=True)
class _Place:
    """Where a value is in its file."""

    name: str = ""  # empty unless it is one of several episodes
    whole: bool = False
    depth: int = 0
    beside: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # all that was passed on the way to it
    near: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # the part of that which it shares with no other

    def episode(self, name: str) -> "_Place":
        return _Place(name, True, self.depth + 1, self.beside)

    def past(self, entries: Mapping[str, Any]) -> "_Place":
        return _Place(self.name, self.whole, self.depth + 1, {**self.beside, **entries}, {**self.near, **entries})


class _Search:
    def __init__(self, source: str, container: str, roles: Roles) -> None:
        self._source = source
        self._container = container
        self._roles = roles
        self._file_is_numbered = bool(_NUMBERED.fullmatch(PurePath(source).stem))
        self._field_names: list[str] = []  # of the file's tuples

    def visit(self, value: Any, place: _Place) -> Iterator[Recording]:
        check_nesting(place.depth)
        value = plain(value)
        if is_mapping(value):
            yield from self._visit_mapping(value, place)
        elif isinstance(value, list):
            yield from self._visit_list(value, place)
        else:
            kind = getattr(value, "text", type(value).__name__)
            raise NoStepsError(f"it holds a {kind}, not a dict of arrays or a list of dicts.")

    def _visit_list(self, items: list[Any], place: _Place) -> Iterator[Recording]:
        written = next((stop for stop in range(len(items), 0, -1) if items[stop - 1] is not None), 0)
        items, first = items[:written], plain(items[0]) if written else None
        if tuples.are_columns(items):
            yield from self._visit_columns(self._named(items), place, "tuple of arrays")
        elif tuples.is_step(first):
            yield from self._visit_columns(self._named(tuples.as_columns(items)), place, "list of tuples")
        elif is_mapping(first) and self._are_steps(items):
            if (odd := next((step for step, item in enumerate(items) if not is_mapping(item)), None)) is not None:
                raise DatasetError(f"step {odd} is a {type(items[odd]).__name__}, not a dict.")
            yield from self._visit_columns(self._columns(flatten(items)), place, "list of steps")
        elif tuples.are_one_step_episodes(items):
            raise DatasetError(
                "it holds episodes of one step each, as tuples of unnamed lists, which are too short to tell what is "
                "what. Save each as a dict, with the keys 'observations' and 'actions'."
            )
        elif odd_items := [item for item in items if not (is_mapping(item) or isinstance(plain(item), list))]:
            raise NoStepsError(f"it holds a list with a {type(odd_items[0]).__name__}, not of steps or episodes.")
        else:
            yield from self._visit_episodes(items, place)

    def _visit_episodes(self, items: list[Any], place: _Place) -> Iterator[Recording]:
        def by_key(chunk: slice) -> dict[str, Any] | None:
            keys = items[0].keys() if is_mapping(items[0]) else None
            return flatten(items[chunk]) if all(is_mapping(i) and i.keys() == keys for i in items[chunk]) else None

        def visit_one(number: int) -> Iterator[Recording]:
            return self.visit(items[number], place.episode(f"trajectory {number}"))

        if items and isinstance(first := plain(items[0]), list) and first and tuples.is_step(first[0]):
            steps = itertools.chain.from_iterable(item for item in map(plain, items) if isinstance(item, list))
            self._named(tuples.as_columns(list(itertools.islice(steps, tuples.SAMPLE))))  # one episode may not tell
        joinable = len(items) >= joining.FEWEST and is_mapping(items[0]) and self._is_joinable(items[0])
        yield from self._joined(len(items), by_key if joinable else None, visit_one, place, "list of trajectories")

    def _joined(
        self,
        count: int,
        by_key: Callable[[slice], dict[str, Any] | None] | None,
        visit_one: Callable[[int], Iterator[Recording]],
        place: _Place,
        layout: str,
    ) -> Iterator[Recording]:
        """Episodes many at a time where they can be joined, and else one by one."""
        for start in range(0, count, joining.MOST):
            stop = min(start + joining.MOST, count)
            episodes = by_key(slice(start, stop)) if by_key else None
            if episodes and (joined := joining.join(episodes, self._roles)):
                recording = self._recording(layout, joined[0], place.episode(f"trajectories {start} to {stop - 1}"))
                yield dataclasses.replace(recording, stops=joined[1])
            else:
                yield from itertools.chain.from_iterable(map(visit_one, range(start, stop)))

    def _is_joinable(self, episode: Any) -> bool:
        """Whether it is short, and plain columns. Joining would make matrices of Tuple actions."""
        if with_numbered_parts(episode, self._roles) is not episode:
            return False
        columns = flatten(episode)
        has_actions = bool(shape_of(self._roles.find(columns, "action")))
        has_envs = shape_of(self._roles.find(columns, "reward", "done", "terminal", "terminated"))[1:2] > (1,)
        return has_actions and not has_envs and joining.are_short(columns) and not batch_size(columns, self._roles)

    def _visit_mapping(self, value: Any, place: _Place) -> Iterator[Recording]:
        holders = {} if self._names_an_action(value) else self._holders(value, place.depth)
        if not holders:
            if not value and isinstance(value, Instance):
                raise NoStepsError(f"it holds a {value.kind} with no fields.")
            yield from self._visit_columns(self._columns(value), place)  # whose missing action is reported later
            return
        place = place.past(_entries({name: child for name, child in value.items() if name not in holders}))
        for name in sorted(holders, key=natural_order):
            is_episode = len(holders) > 1 or any(character.isdigit() for character in str(name))
            yield from self.visit(holders[name], place.episode(str(name)) if is_episode else place)

    def _holders(self, value: Any, depth: int) -> dict[Any, Any]:
        """The entries that have steps somewhere within them."""
        children = {name: plain(child) for name, child in value.items() if name != ATTRIBUTES}
        holders = {name: child for name, child in children.items() if self._holds_actions(child, depth)}
        if "_meta" in holders:  # Tianshou's vector buffers have the same rows again, in a buffer for each env
            return {"_meta": holders["_meta"]}
        if isinstance(value, Instance):  # several of whose fields may lead to one storage
            holders = self._without_aliases(holders, depth)
        return holders or {name: child for name, child in children.items() if _holds_tuples(child, depth)}

    def _without_aliases(self, holders: dict[Any, Any], depth: int) -> dict[Any, Any]:
        """Of those that lead to the same steps, the one that leads there most directly."""
        shortest: dict[int, tuple[int, Any, Any]] = {}  # which keeps each holder alive, so that no id is reused
        for name, holder in holders.items():
            distance = 0
            while is_mapping(holder) and not self._names_an_action(holder):
                holder = next(child for child in map(plain, holder.values()) if self._holds_actions(child, depth))
                distance += 1
            if distance < shortest.get(id(holder), (distance + 1,))[0]:
                shortest[id(holder)] = distance, name, holder
        return {name: holders[name] for _, name, _ in shortest.values()}

    def _visit_columns(self, columns: dict[str, Any], place: _Place, layout: str = "") -> Iterator[Recording]:
        """`layout` is given if the rows are known to be steps."""
        columns = columns | {name: value for name, value in self._about(place.near).items() if name not in columns}
        if not layout and (numbered := split_numbered(columns, self._roles)):
            for number, own in numbered[0].items():
                yield self._recording(
                    "keys numbered by episode", own, place.past(numbered[1]).episode(f"episode_{number}")
                )
        elif streams := written_streams(columns, place.near, self._roles, whole=place.whole):
            for env, own in enumerate(streams.envs):
                label = ", ".join(filter(None, [place.name, f"env {env}" if len(streams.envs) > 1 else ""]))
                recordings = self._visit_rows(own, dataclasses.replace(place, name=label, whole=False), layout)
                for number, recording in enumerate(recordings):
                    recording.own_env = True
                    recording.decisions = {**recording.decisions, **({} if env or number else streams.decisions)}
                    yield recording
        else:
            yield from self._visit_rows(columns, place, layout)

    def _visit_rows(self, columns: dict[str, Any], place: _Place, layout: str) -> Iterator[Recording]:
        batched = "an episode per row of each key"

        def by_key(chunk: slice) -> dict[str, Any]:
            return {
                name: c[chunk] if shape_of(c)[:1] == (count,) else [c] * len(range(count)[chunk])
                for name, c in columns.items()
            }

        def visit_one(number: int) -> Iterator[Recording]:
            yield self._recording(batched, episode_of(columns, count, number), place.episode(f"trajectory {number}"))

        if count := 0 if layout else batch_size(columns, self._roles):
            joinable = count >= joining.FEWEST and joining.are_short(episode_of(columns, count, 0))
            yield from self._joined(count, by_key if joinable else None, visit_one, place, batched)
        else:
            yield self._recording(layout or ("list of trajectories" if place.whole else "flat arrays"), columns, place)

    def _about(self, near: Mapping[str, Any]) -> dict[str, Any]:
        """What the holders of these columns say of their episodes, such as Diffusion Policy's `meta/episode_ends`."""
        about = {name: value for name, value in near.items() if self._roles.of(name) == "about success"}
        about |= {f"{ATTRIBUTES}.{name}": value for name, value in near.items() if self._roles.of(name) == "success"}
        return about | {"episode_ends": near[_EPISODE_ENDS]} if _EPISODE_ENDS in near else about

    def _recording(self, layout: str, columns: dict[str, Any], place: _Place) -> Recording:
        source = f"{self._source}, {place.name}" if place.name else self._source
        columns = {name: column for name, column in columns.items() if not name.endswith(BATCH_SIZE)}
        recording = Recording(source, f"{layout} ({self._container})", columns, place.whole)
        recording.per_step, recording.numbered = layout == "list of steps", bool(_NUMBERED.fullmatch(place.name))
        recording.file_is_numbered = self._file_is_numbered
        used = {
            _EPISODE_ENDS,
            BATCH_SIZE,
            *(name.removeprefix(f"{ATTRIBUTES}.") for name in self._about(place.near)),
        }
        recording.beside = (
            {name: value for name, value in place.beside.items() if name not in used} if place.near else place.beside
        )
        if "tuple" in layout and not all(name.isdigit() for name in self._field_names):
            order = ", ".join(self._field_names)
            recording.decisions = {
                f"rows read as ({order}), which keys= overrides by position": shape_of(
                    self._roles.find(columns, "action")
                )[0]
            }
        return recording

    def _named(self, fields: list[Any]) -> dict[str, Any]:
        self._field_names = self._field_names or tuples.field_names(fields, self._roles)
        return self._columns(tuples.named(fields, self._field_names, self._roles))

    def _columns(self, value: Any) -> dict[str, Any]:
        return flatten(with_numbered_parts(value, self._roles))

    def _names_an_action(self, value: Any) -> bool:
        """Directly, or through a key mapping that reaches into a nested dict. Statistics and settings do not count."""
        names = {str(name): child for name, child in value.items()}
        mapped = [
            source for source in self._roles.options.keys or () if source.replace("/", ".").split(".")[0] in names
        ]
        if any(self._roles.of(source) == "action" for source in mapped):
            return True
        if any(map(self._roles.stands_for_action, names)):
            return True
        found = {name: child for name, child in names.items() if self._roles.of(name) == "action"}
        return any(self._roles.of(name) == "action" and not isinstance(v, str) for name, v in _entries(found).items())

    def _holds_actions(self, value: Any, depth: int) -> bool:
        check_nesting(depth)
        if is_mapping(value):
            children = (plain(child) for name, child in value.items() if name != ATTRIBUTES)
            return self._names_an_action(value) or any(self._holds_actions(child, depth + 1) for child in children)
        return isinstance(value, list) and bool(value) and self._holds_actions(plain(value[0]), depth + 1)

    def _are_steps(self, items: list[Any]) -> bool:
        """Whether dicts hold one step each, of one env or of several, rather than one episode each."""
        find = self._roles.find
        if self._are_steps_of_envs(items):
            return True
        for item in items[:99]:
            columns = self._columns(item)
            action, outcome = find(columns, "action"), find(columns, "reward", "done", "terminal")
            if action is None:
                return False
            shape = shape_of(action)
            lengths = {shape_of(part)[:1] for name, part in columns.items() if self._roles.of(name) == "action"}
            if len(lengths) > 1 and outcome is not None and not shape_of(outcome):  # parts, which share no time axis
                return True
            if len(shape) > 1:
                if is_chunk(shape, shape_of(find(columns, "now", "loose now"))) and not shape_of(outcome):
                    return True
                if shape[0] > 1 or shape_of(outcome) or outcome is None:
                    return False
            elif not shape or (outcome is not None and not shape_of(outcome)):
                return True
            else:  # one value per step, or one action vector: only the other columns can tell
                other = shape_of(find(columns, "now", "loose now"))[:-1] if outcome is None else shape_of(outcome)
                if shape[0] > 1 and other[:1] in (shape, (shape[0] + 1,)):
                    return False
        return True

    def _are_steps_of_envs(self, items: list[Any]) -> bool:
        """The next observations in one dict are then the observations in the one after it, and not its own."""
        pairs = [self._roles.observation_pair(flatten(item)) if is_mapping(item) else None for item in items[:8]]
        if len(pairs) < 2 or not all(pair and all(isinstance(side, np.ndarray) for side in pair) for pair in pairs):
            return False
        sides: list[Any] = pairs
        chained = [np.array_equal(a[1], b[0]) and not np.array_equal(*a) for a, b in itertools.pairwise(sides)]
        return 2 * sum(chained) > len(chained)


def _entries(value: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> dict[str, Any]:
    """Nested dicts as dotted keys. Unlike `flatten`, this leaves lists as they are."""
    check_nesting(depth)
    entries: dict[str, Any] = {}
    for name, item in value.items():
        if is_mapping(item):
            entries |= _entries(item, f"{prefix}{name}.", depth + 1)
        else:
            entries[f"{prefix}{name}"] = item
    return entries


def _holds_tuples(value: Any, depth: int) -> bool:
    """Whether steps that are tuples are within it. Settings may be tuples too, but have no array or dict in them."""
    check_nesting(depth)
    if is_mapping(value):
        return any(_holds_tuples(plain(child), depth + 1) for child in value.values())
    if not isinstance(value, list) or not value:
        return False
    if tuples.is_step(first := plain(value[0])):
        return len(first) > 2 and (len(value) > 9 or any(is_mapping(field) or shape_of(field) for field in first))
    return isinstance(first, list) and _holds_tuples(first, depth + 1)
