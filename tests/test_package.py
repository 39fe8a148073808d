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
