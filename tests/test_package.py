from pathlib import Path

import lerobot_rl as lr

ROOT = Path(__file__).parents[1]


def test_every_public_name_can_be_imported():
    assert [getattr(lr, name).__name__ for name in lr.__all__] == lr.__all__
