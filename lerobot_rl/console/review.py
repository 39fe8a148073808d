"""`view`: the review page, on a dataset or a run."""

import asyncio
import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tornado.web

from lerobot_rl.console.options import LOOPBACK, check_port
from lerobot_rl.console.review_target import ReviewTarget, is_run_or_empty
from lerobot_rl.console.server import Guarded, Handler, PageHandler, Refusal, Route, Server
from lerobot_rl.data.dataset import open_dataset
from lerobot_rl.data.locate import locate
from lerobot_rl.durable import PathLike
from lerobot_rl.errors import check_known
from lerobot_rl.inspection.page import REVIEW, assemble

_EDITS = ("success", "drop", "keep", "task", "reset")


@contextlib.contextmanager
def viewing(
    path: PathLike, host: str = LOOPBACK, port: int = 0, *, insecure: bool = False, **loading: Any
) -> Iterator[str]:
    """Serve the page, and give its address, which is printed before any import. `loading` is for `load_dataset`."""
    check_port("port", port)
    folder = Path(path).expanduser()
    is_run = is_run_or_empty(folder)
    if not is_run:
        locate(path, sha256=loading.get("sha256"))  # a wrong path is refused before there is a page
    with contextlib.closing(ReviewTarget(os.fspath(path), folder if is_run else None)) as target:
        arguments: dict[str, Any] = {"target": target}
        routes: list[Route] = [
            ("/", PageHandler, {"html": assemble(REVIEW)}),
            ("/(episodes|run)", _Reading, arguments),
            (r"/(episodes)/([0-9]{1,18})", _Reading, arguments),
            ("/(edit|undo)", _Editing, arguments),
            (r"/films/([0-9]{1,18})", _Film, arguments | {"turn": asyncio.Lock()}),
            ("/files/(.*)", _Video, arguments),
        ]
        with Server(host, port, routes, "port", insecure=insecure) as server:
            print(f"Review it at {server.address}", flush=True)
            if not is_run:
                target.adopt(open_dataset(path, **loading))
            yield server.address


class _Answering(Handler):
    def initialize(self, target: ReviewTarget) -> None:
        self._target = target

    async def _answer(self, function: Any, *arguments: Any) -> None:
        text = await self.settings["server"].apart(lambda: json.dumps(function(*arguments), allow_nan=False))
        self.set_header("Content-Type", "application/json")
        self.write(text)


class _Reading(_Answering):
    async def get(self, what: str, number: str | None = None) -> None:
        if what == "run":
            await self._answer(self._target.run)
        elif number is None:
            await self._answer(self._target.listing, self.get_query_argument("known", ""))
        else:
            await self._answer(self._target.episodes().details, int(number))


class _Editing(_Answering):
    """Answers with the numbers of the episodes concerned."""

    async def post(self, what: str) -> None:
        await self._answer(self._target.episodes().undo if what == "undo" else self._edit)

    def _edit(self) -> list[int]:
        try:
            changes = dict(json.loads(self.body))
            number = changes.pop("episode")
            if "keep" in changes:
                start, stop = changes["keep"]
                changes["keep"] = range(start, stop)
        except (KeyError, RecursionError, TypeError, ValueError) as error:
            raise Refusal(400, 'An edit is JSON, as in {"episode": 3, "keep": [30, 400]}.') from error
        check_known(changes, _EDITS, "There is no edit")
        return self._target.episodes().edit(number, changes)


class _File(Guarded, tornado.web.StaticFileHandler):
    """Tornado serves the ranges by which a browser seeks."""

    def initialize(self, target: ReviewTarget) -> None:  # type: ignore[override]
        self._target = target

    def compute_etag(self) -> None:
        """Tornado's would read the whole file."""

    async def _send(self, path: Path, include_body: bool) -> None:
        super().initialize(str(path.parent))
        await super().get(path.name, include_body)


class _Film(_File):
    """One is encoded at a time, and none for a page that has meanwhile moved on."""

    def initialize(self, target: ReviewTarget, turn: asyncio.Lock) -> None:  # type: ignore[override]
        self._target = target
        self._turn = turn
        self._is_wanted = True

    def on_connection_close(self) -> None:
        self._is_wanted = False

    async def get(self, path: str, include_body: bool = True) -> None:
        async with self._turn:
            film = self._is_wanted and await self.settings["server"].apart(self._target.film, int(path))
        if film:
            await self._send(film, include_body)


class _Video(_File):
    async def get(self, path: str, include_body: bool = True) -> None:
        if (file := self._target.video(path)) is None:
            raise Refusal(403, "Only videos inside the folder are served.")
        await self._send(file, include_body)
