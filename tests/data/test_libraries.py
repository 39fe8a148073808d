"""Files that other libraries wrote give back what was put in. benchmarks/other_libraries.py made them, and has more."""

import json

import pytest

from benchmarks import other_libraries
from tests.paths import FIXTURES

LIBRARIES = FIXTURES / "libraries"
EXPECTED = json.loads((LIBRARIES / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_a_librarys_file_gives_exactly_its_transitions(tmp_path, name):
    found = other_libraries.loaded_episodes(LIBRARIES / name, tmp_path, EXPECTED[name]["options"])
    assert other_libraries.same_episodes(found, EXPECTED[name]["episodes"])


def test_torchrls_dumps_and_saved_tensordicts_give_exactly_their_transitions(tmp_path):
    other_libraries.write(tmp_path, ["torchrl"])
    assert other_libraries.check(tmp_path) == 0
