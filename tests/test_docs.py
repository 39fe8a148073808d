"""The Python examples in the README and docs/ run as they are written."""

import re
import shutil
from pathlib import Path

import pytest

from tests.layouts import flat, save

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}


@pytest.mark.parametrize("page", sorted(name for name, blocks in EXAMPLES.items() if blocks))
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lerobot_rl.data.formats._registered", {})
    shutil.copytree(ROOT / "datasets", "datasets")
    for name in ("buffer.pkl", "data/xarm_lift_medium/buffer.pkl"):
        save(Path(name), flat())
    names = {}
    exec("\n".join(EXAMPLES[page]), names)
    assert len(names.get("replay", names.get("demos"))) > 0
