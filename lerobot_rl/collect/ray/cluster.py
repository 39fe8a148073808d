"""Joining a Ray cluster, or starting a Ray that stays on this machine. Every private Ray name that we use is here."""

import contextlib
import logging
import secrets
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar
from urllib.parse import urlsplit

from lerobot_rl.errors import ClusterError, ConfigError, import_extra
from lerobot_rl.host import environment

_LOCAL = "local"  # Ray's word for a new instance, whatever RAY_ADDRESS says
_REACH_SECONDS = 10


class RayConnection:
    """A share in this process's one connection to Ray, which ends with the last share unless the user made it."""

    _shares: ClassVar[set["RayConnection"]] = set()
    _session: ClassVar[contextlib.ExitStack] = contextlib.ExitStack()
    _address: ClassVar[str | None] = None  # as it was asked for, if the connection is ours

    def __init__(self, address: str | None) -> None:
        self._ray = ray = import_extra("ray", "ray")
        if not ray.is_initialized():
            RayConnection._end_session()  # of a Ray that somebody else shut down
            RayConnection._session.enter_context(_connected(ray, address or _LOCAL))
            RayConnection._address = address or _LOCAL
        elif address not in (None, "auto", self._address, current := ray.get_runtime_context().gcs_address):
            raise ConfigError(f"This process is connected to the Ray at {current}, so it cannot also join {address}.")
        self._shares.add(self)

    @property
    def is_open(self) -> bool:
        return self in self._shares and self._ray.is_initialized()

    @property
    def ray(self) -> ModuleType:
        """Ray is reached only through this. Called while it is down, it would start itself, with its own defaults."""
        if not self.is_open:
            raise ClusterError("These workers were closed, or Ray was shut down under them.")
        return self._ray

    def close(self) -> None:
        self._shares.discard(self)
        if not self._shares:
            RayConnection._end_session()

    @classmethod
    def _end_session(cls) -> None:
        cls._shares.clear()
        cls._address = None
        cls._session.close()


@contextlib.contextmanager
def loopback_only(home: Path) -> Iterator[None]:
    """Ray's processes, if started within this, listen on loopback and contact nothing else. `home` must outlast them.

    Left to itself, Ray listens on the outside address, asks the cloud providers' metadata addresses where it is
    running even when usage statistics are off, and may report that they are off.
    """
    constants: Any = import_extra("ray._private.ray_constants", "ray")
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")  # so that it need not ask
    settings = {
        "HOME": str(home),
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this makes the node's address loopback
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "off",
        "RAY_worker_niceness": "0",  # Ray's 15 would starve them on a busy machine, with the learner waiting
    }
    clustered = constants.ENABLE_RAY_CLUSTER
    with environment(**settings):
        try:
            constants.ENABLE_RAY_CLUSTER = False  # it was read when Ray was imported, which importing TorchRL does
            _forget_token()
            yield
        finally:
            constants.ENABLE_RAY_CLUSTER = clustered


@contextlib.contextmanager
def _connected(ray: ModuleType, address: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(_forget_token)
        if address == _LOCAL:
            home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lerobot_rl-ray-")))
            with_caches = {"env_vars": {"HOME": str(Path.home())}}
            stack.callback(ray.shutdown, wait_for_processes=True)
            with loopback_only(home):
                _init(ray, address, include_dashboard=False, runtime_env=with_caches)
        else:
            _check_reachable(address)
            stack.callback(ray.shutdown)
            _init(ray, address)
        yield


def _init(ray: ModuleType, address: str, **options: Any) -> None:
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.ERROR, **options)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        action = "start Ray" if address == _LOCAL else f"join the Ray cluster at {address}"
        raise ClusterError(f"Cannot {action}: {' '.join(str(error).split())}") from error
    finally:
        if on_sigterm is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray puts its own in place


def _check_reachable(address: str) -> None:
    """Ray would keep trying for many minutes."""
    if address == "auto":
        return
    try:
        place = urlsplit(address if "://" in address else f"//{address}")
        if not (place.hostname and place.port):
            raise ValueError("it is neither HOST:PORT nor auto")
        socket.create_connection((place.hostname, place.port), _REACH_SECONDS).close()
    except (OSError, ValueError) as error:
        raise ClusterError(
            f"Cannot reach a Ray cluster at {address}: {error}. Give the address that `ray start --head` printed."
        ) from error


def _forget_token() -> None:
    """Ray keeps the first token that it reads, and the next cluster has another."""
    import_extra("ray._raylet", "ray").AuthenticationTokenLoader.instance().reset_cache()
