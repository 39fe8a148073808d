"""Whether an address stays on this machine."""

import ipaddress


def is_loopback(host: str) -> bool:
    """No resolver is asked, so any name but localhost counts as another machine's."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
