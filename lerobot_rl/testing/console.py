"""A command with a page, and two ways to open that: Chromium, and a bare socket that shares no code with the server."""

import contextlib
import http.client
import json
import os
import shutil
import socket
import struct
import subprocess
import sys
import threading
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from playwright.sync_api import Browser, Page, sync_playwright

from lerobot_rl.testing.waiting import PATIENCE, until

COMMAND = [sys.executable, "-c", "import sys; from lerobot_rl.cli.main import main; sys.exit(main())"]
LAPTOP, PHONE = {"width": 1366, "height": 768}, {"width": 390, "height": 780}


class Command:
    """In a process of its own. `address` is the end of the first line of all that it prints."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        pipes: Any = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        command = [*COMMAND, *map(str, arguments)]
        self.process: subprocess.Popen = subprocess.Popen(command, text=True, **pipes, **options)
        assert self.process.stdout
        output = self.process.stdout
        self.lines = [output.readline()]
        self.address = self.lines[0].split()[-1]
        self._reading = threading.Thread(target=lambda: self.lines.extend(output), daemon=True)
        self._reading.start()

    def finish(self, status: int = 0) -> str:
        """Returns its output."""
        actual = self.process.wait(PATIENCE)
        self._reading.join(PATIENCE)
        assert actual == status, "".join(self.lines)
        return "".join(self.lines)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        print("".join(self.lines), file=sys.stderr)


@contextlib.contextmanager
def chromium() -> Iterator[Browser]:
    path = shutil.which("chromium") or shutil.which("google-chrome")
    assert path, "These tests need Chromium on the PATH, as from `apt-get install chromium`."
    flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=flags) as browser:
        yield browser


def fetch(
    address: str, path: str = "/", *, token: bool = True, body: str | bytes | None = None, **headers: Any
) -> tuple[int, bytes]:
    """The status and the content. It always goes to `address`, whatever the headers say."""
    parts = urllib.parse.urlsplit(address)
    with contextlib.closing(http.client.HTTPConnection(parts.netloc, timeout=PATIENCE)) as connection:
        query = f"{'&' if '?' in path else '?'}{parts.query}" if token else ""
        connection.request("GET" if body is None else "POST", path + query, body, headers)
        response = connection.getresponse()
        return response.status, response.read()


class Socket:
    """The live page's WebSocket. It reads only when asked to, so it is a stalled client otherwise."""

    def __init__(self, address: str, *, token: bool = True, **headers: Any) -> None:
        parts = urllib.parse.urlsplit(address)
        self._socket = socket.create_connection((parts.hostname, parts.port), PATIENCE)
        self._file = self._socket.makefile("rb")
        upgrade = {"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Version": "13"}
        headers = {"Host": parts.netloc, "Sec-WebSocket-Key": "dGhlIHNhbXBsZSBub25jZQ=="} | upgrade | headers
        lines = [f"GET /live?{parts.query if token else ''} HTTP/1.1", *(f"{k}: {v}" for k, v in headers.items())]
        self._socket.sendall("\r\n".join([*lines, "", ""]).encode())
        self.status = int(self._file.readline().split()[1])
        self.refusal = self._file.read(int(http.client.parse_headers(self._file).get("Content-Length", 0))).decode()

    def send(self, **message: Any) -> None:
        self.send_bytes(json.dumps(message).encode())

    def send_bytes(self, payload: bytes, claimed: int | None = None) -> None:
        size = claimed or len(payload)
        length = bytes([0x80 | size]) if size < 126 else struct.pack("!BQ", 0xFF, size)
        self._socket.sendall(b"\x81" + length + bytes(4) + payload)  # a mask of zeros changes nothing

    def receive(self) -> Any:
        """A state as a dict, pictures as bytes, or the code and reason of a close as a tuple."""
        opcode, size = self._file.read(2)
        if size > 125:
            size = int.from_bytes(self._file.read(2 if size == 126 else 8))
        payload = self._file.read(size)
        if opcode == 0x88:
            return int.from_bytes(payload[:2]), payload[2:].decode()
        return json.loads(payload) if opcode == 0x81 else payload

    def next_of(self, kind: type) -> Any:
        return until(lambda: isinstance(message := self.receive(), kind) and message, pause=0)

    def wait_for(self, condition: Callable[..., Any] = lambda state: True, **expected: Any) -> dict[str, Any]:
        """Returns the first state that meets both."""

        def matching() -> Any:
            state = self.next_of(dict)
            assert state["phase"] != "fault" or expected.get("phase") == "fault", state["note"]
            return expected.items() <= state.items() and condition(state) and state

        return until(matching, pause=0)

    def close(self) -> None:
        self._file.close()
        self._socket.close()


def wait_until_saved(page: Page) -> None:
    """Until the review page has sent every edit, and shows the answers and the open episode's plots."""
    until(lambda: page.evaluate("!page.pending && !page.isFetching && page.revision !== ''"), pause=0.02)


def save_test_card(path: Path, seconds: float = 10) -> Path:
    """A 640×480 H.264 video, to stand in for a camera."""
    import imageio_ffmpeg

    pattern = ["-f", "lavfi", "-i", f"testsrc2=size=640x480:rate=30:duration={seconds}", "-pix_fmt", "yuv420p"]
    subprocess.run([imageio_ffmpeg.get_ffmpeg_exe(), "-loglevel", "error", *pattern, os.fspath(path)], check=True)
    return path
