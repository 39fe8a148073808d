"""Show what is in a dataset, and what is wrong with it. It writes nothing but the page that you ask for.

lerobot-rl inspect PATH
lerobot-rl inspect PATH html=report.html
"""

from collections.abc import Sequence
from pathlib import Path

from lerobot_rl.cli.config.options import compose, split_paths
from lerobot_rl.errors import ConfigError, check_count


def run(arguments: Sequence[str]) -> None:
    paths, options = split_paths(arguments)
    config = compose("inspect", options)
    if len(paths) != 1:
        raise ConfigError("inspect needs one path (quote a glob): lerobot-rl inspect PATH.")
    html, shown, bound = (
        config.pop("html"),
        check_count("html_episodes", config.pop("html_episodes")),
        config.pop("action_bound"),
    )
    if html and Path(html).suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"html= names the page to write, which must end in .html, not '{html}'.")

    from lerobot_rl.data.locate import locate
    from lerobot_rl.data.options import ImportOptions
    from lerobot_rl.inspection.page import Page
    from lerobot_rl.inspection.summary import summarise

    sha256 = config.pop("sha256")
    page = Page(shown) if html else None
    summary = summarise(paths[0], locate(paths[0], sha256=sha256), ImportOptions.of(**config), bound, page)
    print(summary.text())
    if page:
        page.write(Path(html).expanduser(), summary)
        print(f"\nWrote {html}.")
