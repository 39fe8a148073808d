import ast
import tomllib

from packaging.requirements import Requirement

import lerobot_rl as lr
from tests.paths import ROOT


def test_every_public_name_can_be_imported():
    assert [getattr(lr, name).__name__ for name in lr.__all__] == lr.__all__


def test_no_ffmpeg_is_allowed_that_lacks_the_options_that_we_pass():
    """That of imageio-ffmpeg 0.5 has no -fps_mode."""
    needed = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    assert [each.specifier.contains("0.5.1") for each in needed if each.name == "imageio-ffmpeg"] == [False]


def test_only_replay_reaches_through_a_buffer_to_its_insides():
    """The check of the layers sees imports, but not attributes."""
    inside = {"replay", "store", "migrations", "testing", "upstream.py"}
    private = {"storage", "writer", "_episode_writer"}
    reaches = [
        f"{path.name}:{node.lineno}"
        for path in (ROOT / "lerobot_rl").rglob("*.py")
        if path.relative_to(ROOT / "lerobot_rl").parts[0] not in inside
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr in private
    ]
    assert reaches == []
