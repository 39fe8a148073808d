"""On PYTHONPATH, this makes every Python process refuse, and note, any address but loopback."""

import ipaddress
import os
import sys

_ADDRESSED = {"socket.bind", "socket.connect", "socket.sendto", "socket.sendmsg"}
_NAMED = {"socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"}


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _note(line: str) -> None:
    with open(_LOG, "a") as log:  # noqa: PTH123 (importing pathlib would slow every start)
        log.write(line + "\n")


def _refuse_outside(event: str, arguments: tuple) -> None:
    if event in _ADDRESSED and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in _NAMED and arguments[0] is not None:
        host = arguments[0]
    else:
        return
    if not is_loopback(host.decode() if isinstance(host, bytes) else host):
        _note(f"refused {event} {host!r} in {sys.argv[0]}")
        raise OSError(f"{host!r} is not loopback")


if _LOG := os.environ.get("LOOPBACK_GUARD_LOG", ""):
    _note(f"guarding {' '.join(sys.orig_argv[1:4])!r}")
    sys.addaudithook(_refuse_outside)
