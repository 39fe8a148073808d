"""Find the recordings in nested dicts and lists, whichever container they came from."""

import functools
import re
from collections.abc import Iterator
from typing import Any

from lerobot_rl.data.limits import check_nesting
from lerobot_rl.data.options import ImportOptions
from lerobot_rl.data.readers.batches import split_batch
from lerobot_rl.data.recording import Recording, flatten, is_mapping, naming, natural_order, plain, shape_of
from lerobot_rl.data.rules.keys import role_of
from lerobot_rl.errors import DatasetError

_NUMBERED = re.compile(r"(demo|ep|episode|traj|trajectory)[_-]?\d+", re.IGNORECASE)


def recordings_in(value: Any, source: str, container: str, options: ImportOptions) -> list[Recording]:
    with naming(source):
        return list(_Search(source, container, options).visit(value, "", 0))


class _Search:
    def __init__(self, source: str, container: str, options: ImportOptions) -> None:
        self._source = source
        self._container = container
        self._options = options
        self._role = functools.cache(lambda name: role_of(name, options)[0].removeprefix("next "))

    def visit(self, value: Any, place: str, depth: int) -> Iterator[Recording]:
        """`place` is empty unless the value is one of several episodes."""
        check_nesting(depth)
        value = plain(value)
        if is_mapping(value):
            yield from self._visit_mapping(value, place, depth)
        elif not isinstance(value, list):
            raise DatasetError(f"it holds a {type(value).__name__}, not a dict of arrays or a list of dicts.")
        elif value and is_mapping(value[0]) and self._are_steps(value):
            if (odd := next((step for step, item in enumerate(value) if not is_mapping(item)), None)) is not None:
                raise DatasetError(f"step {odd} is a {type(value[odd]).__name__}, not a dict.")
            yield self._recording("list of steps", flatten(value), place, per_step=True)
        elif not all(is_mapping(item) or isinstance(plain(item), list) for item in value):
            raise DatasetError(
                "it holds tuples or lists of unnamed values, so nothing says which is the action. Save each step or "
                "episode as a dict, as in {'obs': …, 'action': …, 'reward': …}, or read it with register_reader."
            )
        else:
            for number, item in enumerate(value):
                yield from self.visit(item, f"trajectory {number}", depth + 1)

    def _visit_mapping(self, value: Any, place: str, depth: int) -> Iterator[Recording]:
        children = {name: plain(child) for name, child in value.items() if _holds_dicts(plain(child))}
        columns = {} if children and not self._names_an_action(value) else flatten(value)
        if columns or not children:
            if episodes := split_batch(columns, self._role):
                for number, episode in enumerate(episodes):
                    yield self._recording("an episode per row of each key", episode, f"trajectory {number}")
            else:
                yield self._recording("list of trajectories" if place else "flat arrays", columns, place)
            return
        holders = {name: child for name, child in children.items() if self._holds_actions(child, depth)}
        if not holders:
            yield self._recording("flat arrays", flatten(value), place)  # whose missing action is reported later
        ends = children["meta"].get("episode_ends") if is_mapping(children.get("meta")) else None
        if ends is not None and is_mapping(holders.get("data")):  # Diffusion Policy's layout
            holders["data"] = {**holders["data"], "episode_ends": ends}
        for name in sorted(holders, key=natural_order):
            is_episode = len(holders) > 1 or any(character.isdigit() for character in str(name))
            yield from self.visit(holders[name], str(name) if is_episode else place, depth + 1)

    def _recording(self, layout: str, columns: dict[str, Any], place: str, *, per_step: bool = False) -> Recording:
        source = f"{self._source}, {place}" if place else self._source
        layout, numbered = f"{layout} ({self._container})", bool(_NUMBERED.fullmatch(place))
        return Recording(source, layout, columns, whole=bool(place), per_step=per_step, numbered=numbered)

    def _find(self, columns: dict[str, Any], *roles: str) -> Any:
        """A column with the first of these roles that there is."""
        return next((column for role in roles for name, column in columns.items() if self._role(name) == role), None)

    def _names_an_action(self, value: Any) -> bool:
        """Directly, or through a key mapping that reaches into a nested dict."""
        names = [str(name) for name in value.keys()]  # noqa: SIM118 (TensorDicts too)
        mapped = [source for source in self._options.keys or () if source.replace("/", ".").split(".")[0] in names]
        return self._find(dict.fromkeys(names + mapped, True), "action") is not None

    def _holds_actions(self, value: Any, depth: int) -> bool:
        check_nesting(depth)
        if is_mapping(value):
            return self._names_an_action(value) or any(self._holds_actions(plain(v), depth + 1) for v in value.values())
        return isinstance(value, list) and bool(value) and self._holds_actions(plain(value[0]), depth + 1)

    def _are_steps(self, items: list[Any]) -> bool:
        """Whether dicts hold one step each, rather than one episode each."""
        for item in items[:99]:
            columns = flatten(item)
            action, outcome = self._find(columns, "action"), self._find(columns, "reward", "done", "terminal")
            if action is None:
                return False
            shape = shape_of(action)
            if len(shape) > 1:
                if shape[0] > 1 or shape_of(outcome) or outcome is None:
                    return False
            elif not shape or (outcome is not None and not shape_of(outcome)):
                return True
            else:  # one value per step, or one action vector: only the other columns can tell
                other = shape_of(self._find(columns, "now", "loose now"))[:-1] if outcome is None else shape_of(outcome)
                if shape[0] > 1 and other[:1] in (shape, (shape[0] + 1,)):
                    return False
        return True


def _holds_dicts(value: Any) -> bool:
    for _ in range(2):
        value = plain(value[0]) if isinstance(value, list) and value else value
    return is_mapping(value)
