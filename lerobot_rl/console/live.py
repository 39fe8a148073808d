"""Serving the operator state: its state and pictures go out over a WebSocket, and the controls come back."""

import asyncio
import contextlib
import json
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tornado.websocket

from lerobot_rl.console.cameras import Picture
from lerobot_rl.console.operator_state import OperatorState
from lerobot_rl.console.options import ConsoleOptions
from lerobot_rl.console.server import Guarded, PageHandler, Route, Server
from lerobot_rl.errors import ConsoleError
from lerobot_rl.inspection.page import assemble

_TICK = 1 / 10  # seconds between looks at the operator state, and so between a page's pictures at best
_HEARTBEAT = 0.5  # seconds after which an unchanged state is sent again
_MOST_PAGES = 16
_FAREWELL = 1.0  # seconds that the pages have to get the last state


@contextlib.contextmanager
def serving(operator_state: OperatorState, options: ConsoleOptions) -> Iterator[None]:
    """Prints the page's address. An error that ends the block is the last thing that the page shows."""
    html = assemble(Path(__file__).with_name("web") / "live.html")
    routes: list[Route] = [("/", PageHandler, {"html": html}), ("/live", _Socket, {"operator_state": operator_state})]
    with Server(
        options.console_host, options.console_port, routes, "console_port", insecure=options.insecure
    ) as server:
        print(f"The console is at {server.address}", flush=True)
        try:
            yield
        except BaseException as error:
            operator_state.fail(error)
            raise
        finally:
            operator_state.close()
            deadline = time.monotonic() + _FAREWELL
            while operator_state.pages and time.monotonic() < deadline:  # a page hangs up once it knows
                time.sleep(0.02)


class _Socket(Guarded, tornado.websocket.WebSocketHandler):
    """One page. Nothing is queued for it: it gets the newest state once it has taken the last, and pictures only when
    it has asked for the next. So a slow page gets fewer of both, and a stalled one costs nothing.
    """

    def initialize(self, operator_state: OperatorState) -> None:
        self._operator_state, self._server = operator_state, self.settings["server"]
        self._wants_pictures = False
        self._sending: asyncio.Task[None] | None = None

    def open(self, *args: str, **kwargs: str) -> None:
        if self._operator_state.pages >= _MOST_PAGES:
            self.close(1013, f"At most {_MOST_PAGES} pages can be open. Close one.")
            return
        self.set_nodelay(True)
        self._operator_state.pages += 1
        self._server.on_close.add(self._hang_up)
        self._sending = asyncio.create_task(self._keep_informed())

    def on_message(self, message: str | bytes) -> None:
        try:
            self._take(json.loads(message))
        except (ConsoleError, RecursionError, ValueError) as error:
            self._operator_state.controls.leave(self)
            self.close(1008, str(error).encode()[:120].decode(errors="ignore"))

    def on_close(self) -> None:
        self._operator_state.controls.leave(self)
        if self._sending:
            self._sending.cancel()
            self._sending = None
            self._operator_state.pages -= 1
            self._server.on_close.discard(self._hang_up)

    def _hang_up(self) -> None:
        if self.ws_connection and self.ws_connection.stream:
            self.ws_connection.stream.close()

    def _take(self, message: Any) -> None:
        match message:
            case {"move": move}:
                self._operator_state.controls.steer(self, move, message.get("engaged") is True)
            case {"press": button}:
                self._operator_state.press(self, button)
            case {"correct": int(number), "success": bool(success)}:
                self._operator_state.ask_to_correct(number, success)
            case {"away": True}:
                self._operator_state.controls.leave(self)
            case {"pictures": True}:
                self._wants_pictures = self._operator_state.cameras.is_wanted = True
            case _:
                raise ConsoleError("That is no message of the console's.")

    async def _keep_informed(self) -> None:
        told, told_at = "", 0.0
        shown: list[Picture] = []
        with contextlib.suppress(tornado.websocket.WebSocketClosedError):
            while True:
                state, now = json.dumps(self._operator_state.state()), time.monotonic()
                if state != told or now - told_at > _HEARTBEAT:
                    await self.write_message(state)
                    told, told_at = state, now
                pictures = self._operator_state.cameras.pictures() if self._wants_pictures else []
                if pictures and _identities(pictures) != _identities(shown):
                    self._wants_pictures, shown = False, pictures
                    await self.write_message(await self._server.apart(self._pack, pictures), binary=True)
                await asyncio.sleep(now + _TICK - time.monotonic())

    def _pack(self, pictures: list[Picture]) -> bytes:
        """The length of a JSON list of the pictures, that list, and their JPEGs."""
        files = [self._operator_state.cameras.jpeg(picture) for picture in pictures]
        entries = [
            {"name": picture.name, "crop": picture.crop, "bytes": len(file)}
            for picture, file in zip(pictures, files, strict=True)
        ]
        listing = json.dumps(entries).encode()
        return b"".join([struct.pack("<I", len(listing)), listing, *files])


def _identities(pictures: list[Picture]) -> list[int]:
    return [id(picture.source) for picture in pictures]
