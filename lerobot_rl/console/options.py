"""The console's options. This needs neither torch nor the web library."""

import dataclasses
from typing import Annotated

from lerobot_rl.errors import ConfigError, check_count, check_flag, check_number

LOOPBACK = "127.0.0.1"
Host = Annotated[str, "where the page is served; 0.0.0.0 lets a phone open it, and needs insecure=true"]
Insecure = Annotated[bool, "let a token cross the network in the clear, where anyone on it can take that"]
Port = Annotated[int, "the page's; 0 takes a free one"]


def check_port(name: str, port: int) -> None:
    if check_count(name, port, least=0) > 65535:
        raise ConfigError(f"{name} must be from 0 to 65535, not {port}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConsoleOptions:
    console: Annotated[bool, "serve a page with the cameras and the controls, and wait for its Start"] = False
    console_host: Host = LOOPBACK
    console_port: Port = 0
    insecure: Insecure = False
    countdown: Annotated[float, "seconds from the page's Start until anything moves"] = 3.0

    def __post_init__(self) -> None:
        check_flag("console", self.console)
        check_flag("insecure", self.insecure)
        check_port("console_port", self.console_port)
        check_number("countdown", self.countdown, least=0)
