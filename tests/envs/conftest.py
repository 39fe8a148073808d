import pytest

from lerobot_rl.envs.rendering import require_opengl
from lerobot_rl.errors import RenderingError


@pytest.fixture
def opengl():
    try:
        require_opengl()
    except RenderingError as error:
        pytest.skip(str(error))
