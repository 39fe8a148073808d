"""A web server on a thread of its own, and the guard that every request passes."""

import asyncio
import errno
import hmac
import ipaddress
import secrets
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

import tornado.httpserver
import tornado.netutil
import tornado.web

from lerobot_rl.errors import ConsoleError, LeRobotRLError
from lerobot_rl.host import is_loopback
from lerobot_rl.inspection.page import content_policy
from lerobot_rl.robots.metronome import give_way

MESSAGE_BYTES = 2**16
Result = TypeVar("Result")
Route = tuple[str, type[tornado.web.RequestHandler], dict[str, Any]]

_EVERY_ADDRESS = ("0.0.0.0", "::")


class Refusal(tornado.web.HTTPError):
    def __init__(self, status: int, text: str) -> None:
        super().__init__(status)
        self.text = text


class Guarded(tornado.web.RequestHandler):
    """Answers only under one of our host names, to our own page, and with the token. A refusal is plain text."""

    def set_default_headers(self) -> None:
        self.set_header("Cache-Control", "no-store")
        self.set_header("Referrer-Policy", "same-origin")  # the address holds the token
        self.set_header("X-Content-Type-Options", "nosniff")
        self.set_header("Cross-Origin-Resource-Policy", "same-origin")
        self.set_header("X-Frame-Options", "DENY")

    def prepare(self) -> None:
        server: Server = self.settings["server"]
        request = self.request
        # Another site can point a name of its own at this machine, and would then count as our origin.
        if not server.is_called(request.host_name):
            raise Refusal(403, "This page is not served under that host name. Use the address that was printed.")
        if request.headers.get("Origin", own := f"http://{request.host}").lower() != own.lower():
            raise Refusal(403, "Requests from another origin are refused.")
        if not hmac.compare_digest(request.query_arguments.get("token", [b""])[-1], server.token.encode()):
            raise Refusal(403, "The token is missing or wrong. Open the whole address that was printed.")

    def write_error(self, status_code: int, **kwargs: Any) -> None:
        error = kwargs.get("exc_info", (None, None))[1]
        if isinstance(error, LeRobotRLError):
            self.set_status(409)
            text = str(error)
        else:
            text = error.text if isinstance(error, Refusal) else f"{status_code}: {self._reason}."
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        self.finish(text.encode(errors="replace"))

    def log_exception(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if not isinstance(error, LeRobotRLError | tornado.web.HTTPError):  # of which the page is told
            super().log_exception(kind, error, trace)


@tornado.web.stream_request_body
class Handler(Guarded):
    """Guards a request before its `body` is read, and refuses a large one."""

    most_bytes = MESSAGE_BYTES

    def prepare(self) -> None:
        super().prepare()
        self.body = bytearray()
        length = self.request.headers.get("Content-Length", "0")
        if not length.isdecimal() or len(length) > 9 or int(length) > self.most_bytes:
            raise Refusal(413, f"A message may have at most {self.most_bytes:,} bytes.")
        self.request.connection.set_max_body_size(self.most_bytes)  # type: ignore[union-attr]

    def data_received(self, chunk: bytes) -> None:
        self.body += chunk


class PageHandler(Handler):
    def initialize(self, html: str) -> None:
        self._html = html

    def get(self) -> None:
        self.set_header("Content-Security-Policy", content_policy(self._html))
        self.finish(self._html)


class _Elsewhere(Handler):
    def prepare(self) -> None:
        super().prepare()
        raise Refusal(404, "There is nothing at this path.")


class Server:
    """Listens from its creation, and serves within `with`. `port_option` is the user's name for the port.

    Attributes:
        address: With the token, which is new each time.
    """

    def __init__(self, host: str, port: int, routes: Sequence[Route], port_option: str, *, insecure: bool) -> None:
        if not host.strip():  # which a socket would take for every address
            raise ConsoleError("The page's host is empty. Leave it out to serve this machine only.")
        if not (is_loopback(host) or insecure):
            raise ConsoleError(
                f"On {host} the page's token would travel in the clear, and whoever took it could use it. Leave the "
                f"host out, set {port_option}=8000, and tunnel with `ssh -L 8000:127.0.0.1:8000 THIS_MACHINE`. On a "
                "network that you trust, pass insecure=true."
            )
        self._host, self._routes = host.lower(), routes
        try:
            self._sockets = tornado.netutil.bind_sockets(port, host)
        except (OSError, UnicodeError) as error:
            in_use = getattr(error, "errno", None) == errno.EADDRINUSE
            advice = f"Choose another {port_option}, or 0 for a free one." if in_use else "Check the host and port."
            reason = "the port is in use" if in_use else getattr(error, "strerror", error)
            raise ConsoleError(f"Cannot serve the page on {host}:{port}: {reason}. {advice}") from error
        self.token = secrets.token_hex(16)
        name = socket.gethostname() if host in _EVERY_ADDRESS else f"[{host}]" if ":" in host else host
        self.address = f"http://{name}:{self._sockets[0].getsockname()[1]}/?token={self.token}"
        self._workers = ThreadPoolExecutor(2, "lerobot_rl-console", give_way)
        self._started: Future[Callable[[], object]] = Future()  # gives the function that stops it
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), name="lerobot_rl-console")
        self._thread.daemon = True

    def is_called(self, name: str) -> bool:
        """Whether a request's host name is this server's. The port may be a tunnel's."""
        if name in ("localhost", self._host):
            return True
        anywhere = self._host in _EVERY_ADDRESS
        try:
            address = ipaddress.ip_address(name.strip("[]"))
        except ValueError:
            machine = socket.gethostname().lower()
            return anywhere and name in (machine, f"{machine}.local")
        return anywhere or address.is_loopback or str(address) == self._host

    async def apart(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Run slow work on another thread."""
        return await asyncio.get_running_loop().run_in_executor(self._workers, function, *arguments)

    def __enter__(self) -> Self:
        self._thread.start()
        self._stop = self._started.result()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()
        self._thread.join()
        self._workers.shutdown(cancel_futures=True)

    async def _serve(self) -> None:
        self.on_close: set[Callable[[], None]] = set()
        application = tornado.web.Application(
            list(self._routes),
            default_handler_class=_Elsewhere,
            server=self,
            log_function=lambda handler: None,  # it would print the token
            websocket_max_message_size=MESSAGE_BYTES,
        )
        http = tornado.httpserver.HTTPServer(application, max_body_size=MESSAGE_BYTES)
        http.add_sockets(self._sockets)
        loop, stopping = asyncio.get_running_loop(), asyncio.Event()
        self._started.set_result(lambda: loop.call_soon_threadsafe(stopping.set))
        await stopping.wait()
        http.stop()
        for close in list(self.on_close):
            close()
        await http.close_all_connections()
