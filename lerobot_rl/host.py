"""This machine: which addresses stay on it, and the environment that new processes get."""

import contextlib
import ipaddress
import os
from collections.abc import Iterator


def is_loopback(host: str) -> bool:
    """No resolver is asked, so any name but localhost counts as another machine's."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@contextlib.contextmanager
def environment(**variables: str) -> Iterator[None]:
    """Set environment variables for a while."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
