"""Datasets by their id: where LeRobot records them, or from a stand-in for the Hub on loopback."""

import hashlib
import http.server
import json
import os
import re
import shutil
import urllib.parse
from pathlib import Path

import lerobot_rl as lr
from lerobot_rl.testing.crashes import processes
from tests.lerobot_datasets import write_v3
from tests.serving import serving


def hub_of(revisions, fetched):
    """Serves each revision's folder as lab/lift, and notes the files that are downloaded."""
    commits = {hashlib.sha1(name.encode()).hexdigest(): folder for name, folder in revisions.items()}

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
            kind, revision, name = re.fullmatch(r".*/lift/?(revision|tree|resolve)?/?([^/]*)/?(.*)", path).groups()
            commit = revision if revision in commits else hashlib.sha1((revision or "main").encode()).hexdigest()
            if commit not in commits:
                return self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
            folder = commits[commit]
            paths = filter(Path.is_file, folder.rglob("*"))
            files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
            if kind == "resolve":
                fetched.extend([name] if self.command == "GET" else [])
                return self.reply(200, files[name], {"X-Repo-Commit": commit})
            if kind == "tree":
                sums = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
                body = [{"type": "file", "path": name, "size": len(files[name]), "oid": sums[name]} for name in files]
            else:
                body = {"id": "lab/lift", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.reply(200, json.dumps(body).encode(), {})

        def reply(self, status, body, headers):
            self.send_response(status)
            for header in (headers | {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest()}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    return Hub


def load_when_asked(site, home, pipe):
    """In a process of its own, since the Hub's client reads its address when it is imported."""
    os.environ.update(HF_ENDPOINT=site, HF_HOME=str(home), HF_HUB_OFFLINE="0", HF_HUB_DISABLE_TELEMETRY="1")
    os.environ.pop("HF_LEROBOT_HOME", None)
    import huggingface_hub.constants

    assert site == huggingface_hub.constants.ENDPOINT
    while (options := pipe.recv()) is not None:
        huggingface_hub.constants.HF_HUB_OFFLINE = options.pop("offline", False)
        try:
            pipe.send([len(episode) for episode in lr.load_dataset("lab/lift", home, **options).episodes()])
        except Exception as error:
            pipe.send(repr(error))


def test_the_formats_tag_is_taken_and_only_what_is_asked_for_is_fetched(tmp_path):
    write_v3(tmp_path / "tagged", [3, 4, 5], [0, 1, 1], ["top", "wrist"])
    write_v3(tmp_path / "main", [9])
    fetched, (ours, theirs) = [], processes.Pipe()

    def load(**options):
        fetched.clear()
        ours.send(options)
        return ours.recv(), sorted(name for name in fetched if not name.startswith("meta/"))

    with serving(hub_of({"v3.0": tmp_path / "tagged", "main": tmp_path / "main"}, fetched)) as site:
        child = processes.Process(target=load_when_asked, args=(site, tmp_path / "home", theirs), daemon=True)
        child.start()
        theirs.close()
        data, video = (
            "data/chunk-000/file-00{}.parquet".format,
            "videos/observation.images.{}/chunk-000/file-00{}.mp4".format,
        )
        assert load(episodes=[2], cameras=["top"]) == ([5], [data(1), video("top", 1)])
        assert load(cameras=[]) == ([3, 4, 5], [data(0)])
        assert load(cameras=["top"], episodes=[1], offline=True) == ([4], [])
        assert load() == ([3, 4, 5], [video("top", 0), video("wrist", 0), video("wrist", 1)])
        shutil.copytree(tmp_path / "main", tmp_path / "home/lerobot/lab/lift")
        assert load() == ([9], [])
        ours.send(None)
        child.join()


def test_a_repository_without_tags_is_taken_from_its_main_branch(tmp_path):
    write_v3(tmp_path / "main", [9])
    ours, theirs = processes.Pipe()
    with serving(hub_of({"main": tmp_path / "main"}, [])) as site:
        child = processes.Process(target=load_when_asked, args=(site, tmp_path / "home", theirs), daemon=True)
        child.start()
        theirs.close()
        for options in ({}, None):
            ours.send(options)
        assert ours.recv() == [9]
        child.join()


def test_an_id_is_looked_for_where_lerobot_records_first(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path / "my data"))
    write_v3(tmp_path / "my data/me/lift", [3, 4])
    assert len(lr.load_dataset("me/lift")) == 7
