import os
import signal
from pathlib import Path

import pytest

from lerobot_rl.agents.registry import AGENTS
from lerobot_rl.data.exporters.registry import EXPORTERS
from lerobot_rl.data.readers.registry import READERS
from lerobot_rl.envs.registry import ENVS
from lerobot_rl.robots.kinds import ARMS

pytest_plugins = ["tests.skips", "tests.arm_fixtures", "tests.buffer_fixtures"]

# The networks here are tiny, and threads that spin while they wait make the tests crawl on a busy machine.
os.environ["OMP_NUM_THREADS"] = "1"

# Under nohup, the commands that the tests start would inherit deafness to SIGHUP. A handler is not inherited.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *arguments: None)
# And a shell starts its background jobs deaf to Ctrl-C.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)


# Few tests and many seconds. Were they to start last, one process would finish long after the other.
SLOW = (
    "tests/collect/ray/",
    "tests/collect/grpc/",
    "tests/test_examples.py",
    "tests/cli/",
    "tests/runs/",
    "tests/agents/",
    "tests/robots/",
)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.startswith(SLOW))


def seed_torch():
    import torch  # only now, so that it sees OMP_NUM_THREADS

    torch.manual_seed(0)


# Which files a process has run before differs from run to run, and must not reach a test or its module's fixtures.
seeded_module = pytest.fixture(seed_torch, scope="module", autouse=True, name="seeded_module")
seeded = pytest.fixture(seed_torch, autouse=True, name="seeded")


@pytest.fixture(scope="session")
def real_data():
    """The folder of real files from other projects, which is not part of the repository."""
    folder = os.environ.get("LEROBOT_RL_TEST_DATA")
    if not folder:
        pytest.skip("LEROBOT_RL_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    """Keeps tests out of the user's cache and data, and off the Hub."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("XDG_DATA_HOME", os.environ["XDG_CACHE_HOME"] + "_data")
    monkeypatch.setenv("XDG_CONFIG_HOME", os.environ["XDG_CACHE_HOME"] + "_config")
    monkeypatch.setenv("HF_LEROBOT_HOME", os.environ["XDG_CACHE_HOME"] + "_lerobot")
    monkeypatch.delenv("HF_LEROBOT_CALIBRATION", raising=False)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture
def on_cpu(monkeypatch):
    """Has `device="auto"` pass over a GPU: for a test that computes with an agent's parts, or that resumes exactly."""
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in a scratch folder, checks its exit status, and returns its output or else its error."""
    from lerobot_rl.cli.main import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        capsys.readouterr()
        actual, printed = main(list(map(str, arguments))), capsys.readouterr()
        assert actual == status, printed.err
        return printed.err[printed.err.rindex("error: ") :] if status == 1 else printed.out

    return run


@pytest.fixture(autouse=True)
def private_registries(monkeypatch):
    """What a test registers is gone after it."""
    for registry in (AGENTS, ARMS, ENVS, EXPORTERS, READERS):
        monkeypatch.setattr(registry, "_entries", dict(registry))
