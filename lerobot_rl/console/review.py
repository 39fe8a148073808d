"""`view`: the review page, on a dataset or a run."""

import asyncio
import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from types import NoneType
from typing import Any

import tornado.web

from lerobot_rl.agents.base import Agent
from lerobot_rl.console.episodes import ReviewedEpisodes
from lerobot_rl.console.options import LOOPBACK, check_port
from lerobot_rl.console.review_target import ReviewTarget
from lerobot_rl.console.server import Guarded, Handler, PageHandler, Refusal, Route, Server
from lerobot_rl.data.locate import locate
from lerobot_rl.durable import PathLike
from lerobot_rl.errors import check_known
from lerobot_rl.inspection.page import REVIEW, assemble
from lerobot_rl.inspection.values import check_has_critics

_EDITS = ("success", "drop", "keep", "task", "reset", "success_at", "trim_idle")
_EDIT_BYTES = 2**24  # enough to name two million episodes
_FORM = 'An edit is JSON, as in {"episodes": [3], "keep": [30, 400]}.'


@contextlib.contextmanager
def viewing(
    path: PathLike,
    host: str = LOOPBACK,
    port: int = 0,
    *,
    insecure: bool = False,
    agent: Agent | None = None,
    **loading: Any,
) -> Iterator[str]:
    """Serve the page, and give its address, which is printed before any import. `loading` is for `load_dataset`.

    The values of an `agent` are plotted along each episode.
    """
    check_port("port", port)
    if agent:
        check_has_critics(agent)
    with contextlib.closing(ReviewTarget(path, loading, agent)) as target:
        if not target.is_run:
            locate(path, sha256=loading.get("sha256"))  # a wrong path is refused before there is a page
        arguments: dict[str, Any] = {"target": target}
        routes: list[Route] = [
            ("/", PageHandler, {"html": assemble(REVIEW)}),
            ("/(episodes|run)", _Reading, arguments),
            (r"/(episodes)/([0-9]{1,18})", _Reading, arguments),
            ("/(edit|undo|redo)", _Editing, arguments),
            (r"/films/([0-9]{1,18})", _Film, arguments | {"turn": asyncio.Lock()}),
            ("/files/(.*)", _Video, arguments),
        ]
        with Server(host, port, routes, "port", insecure=insecure) as server:
            print(f"Review it at {server.address}", flush=True)
            if not target.is_run:
                target.open()
            yield server.address


class _Answering(Handler):
    def initialize(self, target: ReviewTarget) -> None:
        self._target = target

    async def _answer(self, function: Any, *arguments: Any) -> None:
        text = await self.settings["server"].apart(lambda: json.dumps(function(*arguments), allow_nan=False))
        self.set_header("Content-Type", "application/json")
        self.write(text)

    def _episodes(self) -> ReviewedEpisodes:
        return self._target.episodes(self.get_query_argument("dataset", ""))


class _Reading(_Answering):
    async def get(self, what: str, number: str | None = None) -> None:
        if what == "run":
            await self._answer(self._target.run)
        elif number is None:
            await self._answer(self._target.listing, self.get_query_argument("known", ""))
        else:
            await self._answer(lambda: self._episodes().details(int(number)))


class _Editing(_Answering):
    most_bytes = _EDIT_BYTES

    async def post(self, what: str) -> None:
        await self._answer(self._edit if what == "edit" else lambda: self._retrace(what))

    def _edit(self) -> dict[str, Any]:
        changes = self._message()
        numbers = changes.pop("episodes", None)
        keep = changes.get("keep", [0, 0])
        is_pair = isinstance(keep, list) and len(keep) == 2 and all(type(end) in (int, NoneType) for end in keep)
        if not (isinstance(numbers, list) and is_pair):
            raise Refusal(400, _FORM)
        check_known(changes, _EDITS, "There is no edit")
        return self._episodes().edit(numbers, changes)

    def _retrace(self, verb: str) -> None:
        self._episodes().retrace(verb, self._message().get("history"))

    def _message(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.body))
        except (RecursionError, TypeError, ValueError) as error:
            raise Refusal(400, _FORM) from error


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
        dataset = self.get_query_argument("dataset", "")
        async with self._turn:
            film = self._is_wanted and await self.settings["server"].apart(self._target.film, dataset, int(path))
        if film:
            await self._send(film, include_body)


class _Video(_File):
    async def get(self, path: str, include_body: bool = True) -> None:
        if (file := self._target.video(path)) is None:
            raise Refusal(403, "Only videos inside the folder are served.")
        await self._send(file, include_body)
