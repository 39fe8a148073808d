"""Builds the manual and the reference into a site, in build/docs/html. A broken link or an unlisted page fails it.

The pages keep their places relative to each other, so the same links work here and in a repository browser.
"""

import contextlib
import io
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import yaml

import lerobot_rl as lr
from lerobot_rl.cli.main import COMMANDS
from lerobot_rl.cli.main import main as run_command

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build/docs"
PAGES = BUILD / "pages"
OBJECTS = {name: f"lerobot_rl.{name}" for name in lr.__all__}
OBJECTS["RewardClassifier"] = "lerobot_rl.training.reward.RewardClassifier"  # which `load_classifier` returns
OBJECTS["RobotEnv"] = "lerobot_rl.envs.real.env.RobotEnv"  # whose arguments are those of `make_env("robot")`


def write(name: str, content: str | bytes) -> str:
    path = PAGES / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def copy_page(page: Path) -> str:
    """Copy a page, with the pictures, notebooks and source files to which it links."""
    text = page.read_text()
    for target in re.findall(r"\]\(([^)#:]+)\)", text):
        linked = (page.parent / target).resolve()
        if not linked.is_file():  # Zensical checks only the links to pages and pictures
            sys.exit(f"{page.relative_to(ROOT)} links to {target}, which is not a file.")
        if linked.suffix != ".md":
            write(str(linked.relative_to(ROOT)), linked.read_bytes())
    if page.name == "api.md":
        text = link_names(text, "Library", "reference")
        text = link_names(text, "Command line", "commands")
    return write(str(page.relative_to(ROOT)), text)


def link_names(text: str, heading: str, folder: str) -> str:
    """Link each name under a heading to its generated page, which exists only in the site."""
    section = text.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return text.replace(section, re.sub(r"`(\w+)`", rf"[`\1`](../{folder}/\1.md)", section))


def write_object_page(name: str) -> str:
    """Of a class's members, it shows those that programs may rely on."""
    record = (ROOT / "tests/public_surface.txt").read_text()
    members = re.findall(rf"^{name}\.(\w+)", record, re.M)
    return write(f"reference/{name}.md", f"::: {OBJECTS[name]}\n    options:\n      members: {members or 'false'}\n")


def write_command_page(name: str) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        if run_command([name, "--help"]) != 0:
            sys.exit(f"lerobot-rl {name} --help failed.")
    page = f"# lerobot-rl {name}\n\n````text\n{printed.getvalue()}````\n"
    return write(f"commands/{name}.md", f"---\nhide: [toc]\n---\n{page}")


def listed_pages(nav: str | list | dict) -> Iterator[str]:
    if isinstance(nav, str):
        yield nav
        return
    for entry in nav.values() if isinstance(nav, dict) else nav:
        yield from listed_pages(entry)


def main() -> int:
    shutil.rmtree(BUILD, ignore_errors=True)
    config = yaml.safe_load((ROOT / "docs/site.yml").read_text())
    manual = [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/**/*.md")]
    write("docs/site.css", (ROOT / "docs/site.css").read_text())
    copied = {copy_page(page) for page in manual}
    if differing := copied ^ set(listed_pages(config["nav"])):
        sys.exit(f"The nav in docs/site.yml must list every page, and no other: {', '.join(sorted(differing))}")

    reference = next(tab["Reference"] for tab in config["nav"] if "Reference" in tab)
    reference.append({"Library": [{name: write_object_page(name)} for name in sorted(OBJECTS)]})
    reference.append({"Commands": [{name: write_command_page(name)} for name in sorted(COMMANDS)]})
    (BUILD / "mkdocs.yml").write_text(yaml.safe_dump(config))
    return subprocess.call([sys.executable, "-m", "zensical", "build", "--strict"], cwd=BUILD)


if __name__ == "__main__":
    sys.exit(main())
