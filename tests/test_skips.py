import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = """
import pytest

@pytest.fixture
def opengl():
    pytest.skip("no OpenGL")

def test_in_a_fixture(opengl): ...
def test_in_the_body(): pytest.importorskip("not_installed")
@pytest.mark.skipif(True, reason="needs Chromium")
def test_marked(): ...
@pytest.mark.parametrize("page", [])
def test_with_no_cases(page): ...
@pytest.mark.skipif(True, reason="needs CUDA")
def test_expected(): ...
@pytest.mark.xfail
def test_known_to_fail(): assert False
"""


@pytest.mark.parametrize(
    ("strict", "status", "summary"),
    [("", 0, "6 skipped, 1 xfailed"), ("1", 1, "1 failed, 1 skipped, 1 xfailed, 4 errors")],
)
def test_an_unexpected_skip_fails_in_ci(tmp_path, strict, status, summary):
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_whole_file.py").write_text("import pytest; pytest.importorskip('not_installed')")
    settings = {"PYTHONPATH": str(Path(__file__).parents[1]), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--color=no", "-p", "tests.skips", "--continue-on-collection-errors"],
        cwd=tmp_path,
        env=os.environ | settings | {"LEROBOT_RL_STRICT_SKIPS": strict},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, re.sub(r" in [\d.]+s.*", "", done.stdout.splitlines()[-1])) == (status, summary)
