import pytest


@pytest.fixture(autouse=True)
def untimed(no_timed_saves):
    """In every test here."""
