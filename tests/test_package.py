import subprocess
import sys
import tomllib
from pathlib import Path

import lerobot_rl as lr

ROOT = Path(__file__).parents[1]


def test_every_public_name_can_be_imported():
    assert [getattr(lr, name).__name__ for name in lr.__all__] == lr.__all__


def test_importing_the_package_and_asking_for_help_do_not_load_torch():
    code = "import sys, lerobot_rl.cli.main as m; m.main(['train', '--help']); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_every_subpackage_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("lerobot_rl/**/*.py")}
    assert found <= set(listed)
