"""Show what is in a dataset, and what is wrong with it. It is imported only for html=, or if it has edits.

lerobot-rl inspect PATH
lerobot-rl inspect PATH html=report.html
"""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from lerobot_rl.cli.config.arguments import split_paths
from lerobot_rl.cli.config.compose import compose
from lerobot_rl.errors import ConfigError, check_count
from lerobot_rl.runs.choices import LoadOptions

if TYPE_CHECKING:
    from lerobot_rl.replay.buffer import ExperienceReplay


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(LoadOptions):
    html: Annotated[str | None, "write a self-contained page: html=report.html"] = None
    html_episodes: Annotated[int, "how many episodes get a video and plots in it"] = 50
    action_bound: Annotated[float | None, "warn of actions in unknown units beyond this; 1 for unnamed ones"] = None


def run(arguments: Sequence[str]) -> None:
    paths, rest = split_paths(arguments)
    options = compose(Options, rest)
    if len(paths) != 1:
        raise ConfigError("inspect needs one path (quote a glob): lerobot-rl inspect PATH.")
    html, filmed = options.html, check_count("html_episodes", options.html_episodes)
    if html and Path(html).suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"html= names the page to write, which must end in .html, not '{html}'.")

    from lerobot_rl.data.locate import locate
    from lerobot_rl.data.options import ImportOptions
    from lerobot_rl.inspection.summary import summarise

    loading = options.for_loading()
    sha256 = loading.pop("sha256")
    importing = ImportOptions.of(**loading)
    parts = locate(paths[0], sha256=sha256, options=importing)
    opened = functools.cache(functools.partial(_open, paths[0], sha256=sha256, **loading))
    summary = summarise(paths[0], parts, importing, options.action_bound, opened)
    print(summary.text())
    if html:
        from lerobot_rl.inspection.page import write_page

        write_page(Path(html).expanduser(), opened(), summary.name, summary.sections, filmed)
        print(f"\nWrote {html}.")


def _open(path: str, **options: Any) -> "ExperienceReplay":
    from lerobot_rl.data.dataset import open_dataset  # TorchRL takes longer to import than most datasets do to read

    return open_dataset(path, **options)
