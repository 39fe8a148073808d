import pytest

import lerobot_rl as lr
from tests.layouts import save


@pytest.fixture
def load(tmp_path):
    return lambda value, name="data.pkl", **options: lr.load_dataset(save(tmp_path / name, value), **options)
