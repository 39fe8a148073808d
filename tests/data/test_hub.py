"""Datasets by their id, and uploads: where LeRobot keeps them, or through a stand-in for the Hub on loopback."""

import json
import os
import shutil

import pytest
import yaml

import lerobot_rl as lr
from lerobot_rl.testing.crashes import processes
from lerobot_rl.testing.hub import TOKEN, Hub, Repository, files_in
from tests.lerobot_datasets import write_v3
from tests.serving import serving


def answer(site, home, pipe):
    """In a process of its own, since the Hub's client reads its address when it is imported."""
    os.environ.update(HF_ENDPOINT=site, HF_HOME=str(home), HF_HUB_OFFLINE="0", HF_HUB_DISABLE_TELEMETRY="1")
    os.environ.update(XDG_CACHE_HOME=str(home / "cache"))
    for name in ("HF_LEROBOT_HOME", "HF_HUB_CACHE", "HF_TOKEN_PATH", "HUGGING_FACE_HUB_TOKEN"):
        os.environ.pop(name, None)
    import huggingface_hub.constants

    assert site == huggingface_hub.constants.ENDPOINT
    while (asked := pipe.recv()) is not None:
        function, arguments, options = asked
        huggingface_hub.constants.HF_HUB_OFFLINE = options.pop("offline", False)
        os.environ["HF_TOKEN"] = options.pop("token", TOKEN)
        try:
            pipe.send(function(*arguments, **options))
        except Exception as error:
            pipe.send(repr(error))


def lengths(name, **options):
    return [len(episode) for episode in lr.load_dataset(name, **options).episodes()]


def download_as_lerobot_does(name, home):
    import huggingface_hub

    huggingface_hub.snapshot_download(name, repo_type="dataset", revision="v3.0", cache_dir=home / "lerobot/hub")


class User:
    def __init__(self, hub, home, pipe):
        self.hub, self.home, self._pipe = hub, home, pipe

    def __call__(self, function, *arguments, **options):
        self.hub.fetched.clear()
        self._pipe.send((function, arguments, options))
        return self._pipe.recv()

    def load(self, name, **options):
        return self(lengths, name, **options), sorted(file for file in self.hub.fetched if not file.startswith("meta/"))

    def push(self, source, name, **options):
        return self(lr.convert, source, name, push=True, **options)

    def host(self, name, private=False, **revisions):
        repository = self.hub.repositories[name] = Repository(private)
        for revision, folder in revisions.items():
            repository.commit(files_in(folder), revision)
        return repository


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    hub, home = Hub(), tmp_path_factory.mktemp("home")
    ours, theirs = processes.Pipe()
    with serving(hub.handler()) as site:
        child = processes.Process(target=answer, args=(site, home, theirs), daemon=True)
        child.start()
        theirs.close()
        yield User(hub, home, ours)
        ours.send(None)
        child.join()


def test_the_formats_tag_is_taken_and_only_what_is_asked_for_is_fetched(user, tmp_path):
    write_v3(tmp_path / "tagged", [3, 4, 5], [0, 1, 1], ["top", "wrist"])
    write_v3(tmp_path / "main", [9])
    user.host("lab/lift", main=tmp_path / "main", **{"v3.0": tmp_path / "tagged"})
    data = "data/chunk-000/file-00{}.parquet".format
    video = "videos/observation.images.{}/chunk-000/file-00{}.mp4".format
    assert user.load("lab/lift", episodes=[2], cameras=["top"]) == ([5], [data(1), video("top", 1)])
    assert user.load("lab/lift", cameras=[]) == ([3, 4, 5], [data(0)])
    assert user.load("lab/lift", cameras=["top"], episodes=[1], offline=True) == ([4], [])
    assert user.load("lab/lift") == ([3, 4, 5], [video("top", 0), video("wrist", 0), video("wrist", 1)])
    shutil.copytree(tmp_path / "main", user.home / "lerobot/lab/lift")
    assert user.load("lab/lift") == ([9], [])


def test_a_repository_without_tags_is_taken_from_its_main_branch(user, tmp_path):
    write_v3(tmp_path / "main", [9])
    user.host("lab/untagged", main=tmp_path / "main")
    assert user(lengths, "lab/untagged") == [9]


def test_an_id_is_looked_for_where_lerobot_records_first(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path / "my data"))
    write_v3(tmp_path / "my data/me/lift", [3, 4])
    assert len(lr.load_dataset("me/lift")) == 7


def test_what_lerobot_downloaded_is_not_fetched_again(user, tmp_path):
    write_v3(tmp_path / "data", [3, 4])
    user.host("lab/fetched", **{"v3.0": tmp_path / "data"})
    assert user(download_as_lerobot_does, "lab/fetched", user.home) is None
    assert user.load("lab/fetched", offline=True) == user.load("lab/fetched") == ([3, 4], [])


def test_an_older_kind_of_download_serves_only_while_the_hub_does_not(user, tmp_path):
    write_v3(tmp_path / "data", [3, 4])
    user.host("lab/old", **{"v3.0": tmp_path / "data"})
    write_v3(user.home / "lerobot/lab/old", [9])
    (user.home / "lerobot/lab/old/.cache/huggingface/download").mkdir(parents=True)
    assert user(lengths, "lab/old", offline=True) == [9]
    assert user(lengths, "lab/old") == [3, 4]


def test_a_push_is_private_has_a_card_and_a_tag_and_replaces_the_one_before(user, tmp_path):
    source = tmp_path / "secret place"
    write_v3(source, [3, 4, 5], cameras=["top"])
    info = json.loads((source / "meta/info.json").read_text()) | {"robot_type": "arm\n```\n<script>"}
    (source / "meta/info.json").write_text(json.dumps(info))
    user.push(source, "me/cube")
    repository = user.hub.repositories["me/cube"]
    files = repository.files("v3.0")
    assert repository.private and any(name.startswith("videos/") for name in files)
    assert not any(word in content for content in files.values() for word in (b"secret", bytes(tmp_path.parent)))
    _, header, text = files["README.md"].decode().split("---\n")
    assert yaml.safe_load(header)["tags"] == ["LeRobot"]
    assert text.count("```") == 4 and "<script>" not in text
    assert user(lengths, "me/cube") == [3, 4, 5]

    repository.commit(files | {"LICENSE": b"mine"})
    user.push(source, "me/cube", drop=[0], cameras=[], private=False)
    lr.convert(source, tmp_path / "local", format="lerobot", drop=[0], cameras=[])
    assert repository.files("v3.0").keys() == {*files_in(tmp_path / "local"), "README.md", "LICENSE", ".gitattributes"}
    assert repository.private and repository.references["v3.0"] == repository.references["main"]
    assert user(lengths, "me/cube") == [4, 5]
    assert not list((user.home / "cache/lerobot_rl/uploads").iterdir())


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("me/new", {"token": ""}, "needs a Hugging Face token"),
        ("me/new", {"token": "hf_wrong"}, "Invalid user token"),
        ("me/new", {"offline": True}, "Cannot push"),
        ("me/new", {"format": "xarm"}, "for a LeRobotDataset"),
        ("you/new", {}, "one of: me, lab"),
        *((name, {}, "an id such as") for name in ("new", "/tmp/new", "me/a/b", "me/a b", "../new", "me/a--b")),
    ],
)
def test_a_push_that_cannot_succeed_is_refused_before_its_source_is_read(user, name, options, message):
    assert message in user.push("/no/such/source", name, **options)
    assert name not in user.hub.repositories


def test_a_token_that_only_reads_is_refused(user, monkeypatch):
    monkeypatch.setattr(user.hub, "role", "read")
    assert "may only read" in user.push("/no/such/source", "me/new")


def test_nothing_is_published_or_deleted_unasked(user, tmp_path):
    write_v3(source := tmp_path / "source", [3, 4])
    (tmp_path / "other").mkdir()
    (tmp_path / "other/notes.txt").write_text("theirs")
    repository = user.host("lab/open", main=tmp_path / "other")
    assert "private=false" in user.push(source, "lab/open", replace=True)
    assert "replace=true" in user.push(source, "lab/open", private=False)
    assert len(repository.commits) == 1
    user.push(source, "lab/open", private=False, replace=True)
    assert "notes.txt" not in repository.files("v3.0")
    user.push(source, "me/published", private=False)
    assert not user.hub.repositories["me/published"].private
