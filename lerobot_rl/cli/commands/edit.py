"""Correct the labels of a buffer or a dataset. No step is rewritten, and a running learner sees it at once.

lerobot-rl edit PATH failure=[3] success=[5,6] drop=[4]
lerobot-rl edit PATH episodes=[7] keep=30:400
lerobot-rl edit PATH episodes=[7] success_at=312
lerobot-rl edit PATH episodes=all task="Stack the cubes"
lerobot-rl edit PATH undo=true   (or redo=true, or history=true)

Episodes have the numbers that `inspect` shows. With only a PATH, it lists the edits that are in force.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated

from lerobot_rl.cli.config.arguments import split_paths
from lerobot_rl.cli.config.compose import compose
from lerobot_rl.errors import ConfigError
from lerobot_rl.runs.choices import CacheRoot, Sha256


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    success: Annotated[str | None, "mark these episodes as successes: [5,6], 5:20 or all"] = None
    failure: Annotated[str | None, "mark these as failures"] = None
    drop: Annotated[str | None, "leave these out"] = None
    reset: Annotated[str | None, "take back every edit of these"] = None
    episodes: Annotated[str | None, "those that keep=, success_at=, task= and reward= are for"] = None
    keep: Annotated[str | None, "their recorded steps from one up to another: 30:400, 30: or :-5"] = None
    success_at: Annotated[int | None, "the recorded step at which they succeed, and end"] = None
    task: Annotated[str | None, 'their task; "" removes it'] = None
    reward: Annotated[float | None, "the reward of their last step"] = None
    undo: Annotated[bool, "take back the latest edit"] = False
    redo: Annotated[bool, "make again the edit that was undone last"] = False
    history: Annotated[bool, "list the edits in the order in which they were made"] = False
    keys: Annotated[Mapping[str, str | None] | None, "for the import, as you load this dataset: keys.u=action"] = None
    root: CacheRoot = None
    sha256: Sha256 = None


def run(arguments: Sequence[str]) -> None:
    paths, rest = split_paths(arguments)
    changes = dict(vars(compose(Options, rest)))
    if len(paths) != 1:
        raise ConfigError("edit needs one path (quote a glob): lerobot-rl edit PATH failure=[3].")
    loading = {name: changes.pop(name) for name in ("keys", "root", "sha256")}
    verbs = [name for name in ("undo", "redo", "history") if changes.pop(name)]
    changes = {name: value for name, value in changes.items() if value is not None}
    if verbs and len(asked := [*verbs, *changes]) > 1:
        raise ConfigError(f"{asked[0]}=true stands alone, so it cannot go with {asked[1]}=.")

    from lerobot_rl.data.editor import Editor

    editor = Editor(paths[0], **loading)
    if verbs == ["history"]:
        print("\n".join(editor.history()) or "No edit has been made.")
        return
    if not (verbs or changes):
        print("\n".join(map(editor.describe, editor.edited())) or "No episode has been edited.")
        return
    changed = getattr(editor, verbs[0])() if verbs else editor.apply(**changes)
    print("\n".join(map(editor.describe, changed)) or "Nothing changed: those are their labels already.")
