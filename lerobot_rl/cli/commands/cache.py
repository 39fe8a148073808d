"""List the cache of imported datasets, or remove what is no longer needed.

lerobot-rl cache
lerobot-rl cache prune=true

Datasets, their labels, and whatever is in use are never removed.
"""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from lerobot_rl.cli.config.arguments import split_paths
from lerobot_rl.cli.config.compose import compose
from lerobot_rl.durable import in_words
from lerobot_rl.errors import ConfigError
from lerobot_rl.runs.choices import CacheRoot

if TYPE_CHECKING:
    from lerobot_rl.data.cache_entries import CacheEntry


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    prune: Annotated[bool, "remove the entries that are not current"] = False
    all: Annotated[bool, "with prune, remove the current ones and the downloads too"] = False
    root: CacheRoot = None


def run(arguments: Sequence[str]) -> None:
    paths, rest = split_paths(arguments)
    options = compose(Options, rest)
    if paths or (options.all and not options.prune):
        raise ConfigError("`lerobot-rl cache` lists the cache, prune=true prunes it, and root=FOLDER names another.")

    from lerobot_rl.data.cache_entries import list_cache, prune_cache
    from lerobot_rl.data.locate import cache_root

    entries = prune_cache(options.root, all=options.all) if options.prune else list_cache(options.root)
    for entry in entries:
        print(_line(entry))
    total = f"{len(entries):,} entries, {in_words(sum(entry.nbytes for entry in entries))}"
    print(f"{'Removed' if options.prune else 'There are'} {total}, in {cache_root(options.root)}.")


def _line(entry: "CacheEntry") -> str:
    state = f"{entry.state}, in use" if entry.in_use else entry.state
    more = f" and {len(entry.sources) - 1:,} more" if entry.sources[1:] else ""
    name = f"{entry.sources[0]}{more}" if entry.sources else entry.path
    return f"{in_words(entry.nbytes):>10}  {entry.kind:<9}{state:<20}{name}"
