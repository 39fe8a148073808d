import os
import signal
from pathlib import Path

import pytest

# The networks here are tiny, and threads that spin while they wait make the tests crawl on a busy machine.
os.environ["OMP_NUM_THREADS"] = "1"

# Under nohup, the commands that the tests start would inherit deafness to SIGHUP. A handler is not inherited.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *arguments: None)


@pytest.fixture(scope="session")
def real_data():
    """The folder of real files from other projects, which is not part of the repository."""
    folder = os.environ.get("LEROBOT_RL_TEST_DATA")
    if not folder:
        pytest.skip("LEROBOT_RL_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    """Keeps tests out of the user's cache, and off the Hub."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
