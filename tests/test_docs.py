"""The examples in the README and docs/ run as they are written, and their links lead somewhere."""

import re
import shlex
import shutil
import string
from pathlib import Path

import pytest

import lerobot_rl as lr
from lerobot_rl.cli.main import COMMANDS
from lerobot_rl.robots.setups import setup_path
from tests.commands import compose
from tests.layouts import flat, save
from tests.paths import FIXTURES, ROOT

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
GUIDES = sorted(ROOT.glob("docs/guides/*.md"))  # tests/guides.py runs their examples


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.S)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_the_python_examples_run(page, monkeypatch):
    for name in ("buffer.pkl", "data/xarm_lift_medium/buffer.pkl"):
        save(Path(name), flat())
    names = {}
    exec("\n".join(blocks(page, "python")), names)
    assert len(names.get("replay", names.get("demos"))) > 0


@pytest.mark.parametrize("page", [page for page in PAGES if "lerobot-rl " in "".join(blocks(page, "sh"))])
def test_the_commands_have_valid_options(page):
    """Most take minutes, or an arm. The tests of each command run short forms of them."""
    shutil.copytree(FIXTURES / "robot_v1", setup_path("desk").parent)
    Path("recipes").mkdir()
    Path("recipes/small.yaml").write_text(*blocks("training.md", "yaml"))
    variables, commands = {}, []
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        match shlex.split(string.Template(line).safe_substitute(variables), comments=True):
            case ["lerobot-rl", command, *arguments]:
                on_disk = ("checkpoint=", "init_from=", "resume=")  # which would be read
                if "--multirun" in arguments:
                    arguments = [a.partition(",")[0] for a in arguments if a != "--multirun"]
                commands.append(compose(command, [a for a in arguments if not a.startswith(on_disk)]))
            case [assignment] if "=" in assignment:
                variables.update([assignment.split("=", 1)])
    assert commands


@pytest.mark.parametrize("page", [*PAGES.values(), *GUIDES], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_api_page_has_every_name_and_command():
    assert {*lr.__all__, *COMMANDS} <= set(re.findall(r"`(\w+)", PAGES["api.md"].read_text()))
