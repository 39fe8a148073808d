import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_data():
    """The folder of real files from other projects, which is not part of the repository."""
    folder = os.environ.get("LEROBOT_RL_TEST_DATA")
    if not folder:
        pytest.skip("LEROBOT_RL_TEST_DATA is not set")
    return Path(folder)
