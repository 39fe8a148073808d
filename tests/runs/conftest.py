import pytest

from lerobot_rl.training.metrics import MetricsLog


@pytest.fixture
def curves():
    """Ask for this to have runs draw their curves, which takes longer than all else that a tiny run does."""


@pytest.fixture(autouse=True)
def no_curves(request, monkeypatch):
    if "curves" not in request.fixturenames:
        monkeypatch.setattr(MetricsLog, "_draw_curves", lambda metrics: None)
