"""What the tests of the store and of replay share."""

import math

import numpy as np
import pytest

from lerobot_rl import durable
from lerobot_rl.media.mp4 import Mp4
from lerobot_rl.store import autosave
from lerobot_rl.testing.videos import H264, encode, moving


@pytest.fixture
def no_timed_saves(monkeypatch):
    """So that what a test finds on disk does not depend on how fast it ran."""
    monkeypatch.setattr(autosave, "PERIOD", math.inf)


@pytest.fixture
def no_syncs(monkeypatch):
    """For speed."""
    monkeypatch.setattr(durable, "sync", lambda _: None)


@pytest.fixture
def saving_every_step(monkeypatch, no_timed_saves):
    """Each write first moves the earlier ones' steps to their journals, and no thread does so meanwhile."""
    monkeypatch.setattr(autosave, "PERIOD", 0)
    monkeypatch.setattr(autosave.Autosave, "_run", lambda *_: None)


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    """256 frames of video, with B-frames and a key frame every 8."""
    path = encode(tmp_path_factory.mktemp("clip") / "clip.mp4", moving(256, 16, 24), f"{H264} -g 8")
    return Mp4(path).cut(np.arange(256))


@pytest.fixture
def count_calls(monkeypatch):
    """Given a function's owner and name, returns a list that gets the arguments of each later call."""

    def count(owner, name):
        calls = []
        original = getattr(owner, name)

        def counted(*arguments, **options):
            calls.append(arguments)
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, counted)
        return calls

    return count
