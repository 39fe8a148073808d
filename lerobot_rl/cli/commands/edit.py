"""Correct the labels of a buffer or a dataset. No step is rewritten, and a running learner sees it at once.

lerobot-rl edit PATH failure=[3] success=[5,6] drop=[4]
lerobot-rl edit PATH drop=flagged   (or a flag's name: drop=[jerky,frozen])
lerobot-rl edit PATH trim_idle=all
lerobot-rl edit PATH episodes=[7] keep=30:400
lerobot-rl edit PATH episodes=[7] success_at=312
lerobot-rl edit PATH episodes=all task="Stack the cubes"
lerobot-rl edit PATH undo=true   (or redo=true, or history=true)

Episodes have the numbers and flags that `inspect` shows. With only a PATH, it lists the edits that are in force.
Give it any options of the import that the dataset needs, such as keys= or episode_length=.
"""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

from lerobot_rl.cli.config.arguments import split_paths
from lerobot_rl.cli.config.compose import compose
from lerobot_rl.errors import ConfigError
from lerobot_rl.runs.choices import CacheRoot, LoadOptions

_EDITS = (
    "success",
    "failure",
    "drop",
    "restore",
    "reset",
    "trim_idle",
    "episodes",
    "keep",
    "success_at",
    "task",
    "reward",
)
_VERBS = ("undo", "redo", "history")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(LoadOptions):
    """`success`, `drop` and `episodes` name what to edit here, and are no options of the import."""

    success: Annotated[str | None, "mark these episodes as successes: [5,6], 5:20, all, flagged or a flag"] = None  # type: ignore[assignment]
    failure: Annotated[str | None, "mark these as failures"] = None
    drop: Annotated[str | None, "leave these out"] = None  # type: ignore[assignment]
    restore: Annotated[str | None, "bring these back, if they are dropped"] = None
    reset: Annotated[str | None, "take back every edit of these"] = None
    trim_idle: Annotated[str | None, "trim the waits at the start and the end of these"] = None
    episodes: Annotated[str | None, "those that keep=, success_at=, task= and reward= are for"] = None  # type: ignore[assignment]
    keep: Annotated[str | None, "their recorded steps from one up to another: 30:400, 30: or :-5"] = None
    success_at: Annotated[int | None, "the recorded step at which they succeed, and end"] = None
    task: Annotated[str | None, 'their task; "" removes it'] = None
    reward: Annotated[float | None, "the reward of their last step"] = None
    undo: Annotated[bool, "take back the latest edit"] = False
    redo: Annotated[bool, "make again the edit that was undone last"] = False
    history: Annotated[bool, "list the edits in the order in which they were made"] = False
    root: CacheRoot = None


def run(arguments: Sequence[str]) -> None:
    paths, rest = split_paths(arguments)
    options = vars(compose(Options, rest))
    if len(paths) != 1:
        raise ConfigError("edit needs one path (quote a glob): lerobot-rl edit PATH failure=[3].")
    verbs = [name for name in _VERBS if options[name]]
    changes = {name: options[name] for name in _EDITS if options[name] is not None}
    asked = [*verbs, *changes]
    if verbs and len(asked) > 1:
        raise ConfigError(f"{asked[0]}=true stands alone, so it cannot go with {asked[1]}=.")

    from lerobot_rl.data.editor import Editor

    editor = Editor(paths[0], **{name: value for name, value in options.items() if name not in (*_EDITS, *_VERBS)})
    if options["history"]:
        lines = editor.history() or ["No edit has been made."]
    elif options["undo"]:
        lines = editor.describe(editor.undo())
    elif options["redo"]:
        lines = editor.describe(editor.redo())
    elif changes:
        lines = editor.describe(editor.apply(**changes)) or ["Nothing changed: no episode needed that edit."]
    else:
        lines = editor.describe(editor.edited()) or ["No episode has been edited."]
    print("\n".join(lines if asked else [*lines, *editor.notices()]))
