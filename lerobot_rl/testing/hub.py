"""A stand-in for the Hugging Face Hub, with just the requests that `huggingface_hub` makes to fetch and to upload.

It takes every file inside its commit, so nothing that is tried against it exercises Git LFS or Xet.
"""

import base64
import dataclasses
import hashlib
import http.server
import json
import re
import urllib.parse
from pathlib import Path
from typing import Any, NamedTuple

TOKEN = "hf_stand_in"

Files = dict[str, bytes]


@dataclasses.dataclass
class Repository:
    private: bool = False
    commits: dict[str, Files] = dataclasses.field(default_factory=dict)
    references: dict[str, str] = dataclasses.field(default_factory=dict)  # "main" and the tags, each to a commit

    def commit(self, files: Files, reference: str = "main") -> str:
        name = hashlib.sha1(repr((len(self.commits), files)).encode()).hexdigest()
        self.commits[name] = files
        self.references[reference] = name
        return name

    def files(self, reference: str = "main") -> Files:
        return self.commits[self.references[reference]]


def files_in(folder: Path) -> Files:
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class _Reply(NamedTuple):
    body: Any = None
    status: int = 200
    headers: tuple[tuple[str, str], ...] = ()


class Hub:
    """Its one account is "me", in the organisation "lab". Serve `handler()` on loopback, and set HF_ENDPOINT."""

    def __init__(self) -> None:
        self.repositories: dict[str, Repository] = {}
        self.fetched: list[str] = []
        self.role = "write"

    def handler(self) -> type[http.server.BaseHTTPRequestHandler]:
        hub = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def respond(self) -> None:
                path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
                sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                reply = hub.reply(self.command, path, sent, self.headers.get("Authorization") == f"Bearer {TOKEN}")
                body = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body or {}).encode()
                self.send_response(reply.status)
                for header in (*reply.headers, ("Content-Length", str(len(body))), ("ETag", _digest(body))):
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else body)

            def log_message(self, *arguments: Any) -> None:
                pass

            do_GET = do_HEAD = do_POST = do_DELETE = respond

        return Handler

    def reply(self, method: str, path: str, sent: bytes, is_known: bool) -> _Reply:
        if not is_known and (method in ("POST", "DELETE") or path == "/api/whoami-v2"):
            return _Reply({"error": "Invalid credentials"}, 401)
        if path == "/api/whoami-v2":
            return _Reply({"name": "me", "orgs": [{"name": "lab"}], "auth": {"accessToken": {"role": self.role}}})
        if path == "/api/repos/create":
            return self._create(json.loads(sent))
        found = re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/]+)/?([^/]*)/?([^/]*)/?(.*)", path)
        if not found:
            return _Reply(status=200 if path == "/api/validate-yaml" else 404)
        name, action, revision, file = found.groups()
        repository = self.repositories.get(name)
        if repository is None or (repository.private and not is_known):
            return _missing("RepoNotFound")
        commit = repository.references.get(revision or "main", revision)
        if commit not in repository.commits:
            return _missing("RevisionNotFound")
        if method in ("POST", "DELETE"):
            return _change(repository, f"{method} {action}", revision, commit, sent)
        if action == "resolve" and method == "GET":
            self.fetched.append(file)
        return _read(repository, name, action, commit, file)

    def _create(self, asked: dict[str, Any]) -> _Reply:
        name = f"{asked['organization']}/{asked['name']}"
        body = {"url": f"datasets/{name}"}
        if name in self.repositories:
            return _Reply(body, 409)
        self.repositories[name] = Repository(asked.get("visibility") == "private" or bool(asked.get("private")))
        self.repositories[name].commit({".gitattributes": b""})
        return _Reply(body)


def _read(repository: Repository, name: str, action: str, commit: str, file: str) -> _Reply:
    files = repository.commits[commit]
    if action == "resolve":
        return _Reply(files[file], headers=(("X-Repo-Commit", commit),)) if file in files else _missing("EntryNotFound")
    if action == "tree":
        return _Reply([{"type": "file", "path": p, "size": len(files[p]), "oid": _digest(files[p])} for p in files])
    if action == "refs":
        listed = [{"name": n, "ref": f"refs/tags/{n}", "targetCommit": c} for n, c in repository.references.items()]
        return _Reply({"branches": [], "converts": [], "tags": [each for each in listed if each["name"] != "main"]})
    siblings = [{"rfilename": path} for path in files]
    return _Reply({"id": name, "sha": commit, "private": repository.private, "siblings": siblings})


def _change(repository: Repository, action: str, revision: str, commit: str, sent: bytes) -> _Reply:
    if action == "DELETE tag":
        del repository.references[revision]
        return _Reply()
    if action == "POST tag":
        tag = json.loads(sent)["tag"]
        return _Reply(status=200 if repository.references.setdefault(tag, commit) == commit else 409)
    if action == "POST preupload":
        asked = json.loads(sent)["files"]
        return _Reply({"files": [each | {"uploadMode": "regular", "shouldIgnore": False} for each in asked]})
    files = dict(repository.commits[commit])
    for line in map(json.loads, sent.splitlines()):
        if line["key"] == "file":
            files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
        elif line["key"] == "deletedFile":
            del files[line["value"]["path"]]
    made = repository.commit(files)
    return _Reply({"commitOid": made, "commitUrl": f"datasets/me/any/commit/{made}"})


def _missing(code: str) -> _Reply:
    return _Reply(status=404, headers=(("X-Error-Code", code),))


def _digest(content: bytes) -> str:
    return hashlib.sha1(content).hexdigest()
