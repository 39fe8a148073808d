"""Uploading a LeRobotDataset to the Hugging Face Hub."""

import contextlib
import json
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lerobot_rl import durable
from lerobot_rl.data.readers.lerobot_spec import NOTES
from lerobot_rl.errors import ConfigError, DatasetError, LeRobotRLError, import_extra

_FOLDERS = ("data/", "meta/", "videos/")  # whose every file is an export's
_OF_A_NEW_REPOSITORY = {".gitattributes", "README.md"}

_CARD = """\
---
task_categories:
- robotics
tags:
- LeRobot
configs:
- config_name: default
  data_files: data/*/*.parquet
---

# Robot episodes

{episodes:,} episodes, with {frames:,} frames at {fps:g} fps, exported by `lerobot_rl` as a LeRobotDataset {version}.

```python
from lerobot.datasets.lerobot_dataset import LeRobotDataset

dataset = LeRobotDataset("{id}")
```

## Structure

From [meta/info.json](meta/info.json):

```json
{info}
```
"""


class Repository:
    """A dataset on the Hub. Making this checks whatever could refuse a push, and changes nothing there."""

    def __init__(self, name: str, *, private: bool, replace: bool) -> None:
        self._hub = import_extra("huggingface_hub", "lerobot")
        self._errors = import_extra("huggingface_hub.errors", "lerobot")
        self._id = name
        self._private = private
        self._replace = replace
        self._check_id()
        if not self._hub.get_token():
            raise ConfigError("push=true needs a Hugging Face token that may write: `hf auth login`, or set HF_TOKEN.")
        self._api = self._hub.HfApi()
        with self._asking():
            self._check_account(self._api.whoami())
            with contextlib.suppress(self._errors.RepositoryNotFoundError):
                self._checked_contents()

    @contextlib.contextmanager
    def staging(self, parent: Path) -> Iterator[Path]:
        """An empty folder for the export, which no other push to this repository can have meanwhile."""
        folder = parent / self._id.replace("/", "--")
        with durable.disk_errors(f"create {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
        with durable.occupy(folder):
            for left_over in filter(Path.is_dir, folder.iterdir()):
                shutil.rmtree(left_over)
            try:
                yield folder
            finally:
                shutil.rmtree(folder, ignore_errors=True)

    def push(self, root: Path) -> None:
        """In one commit, to which the tag of the format's version then moves. LeRobot loads that tag."""
        info = durable.read_json(root / "meta/info.json")
        (root / "README.md").write_text(_card(self._id, info), encoding="utf-8")
        files = {path.relative_to(root).as_posix(): path for path in sorted(root.rglob("*")) if path.is_file()}
        dataset = {"repo_id": self._id, "repo_type": "dataset"}
        tag = info["codebase_version"]
        with self._asking():
            self._api.create_repo(**dataset, private=self._private, exist_ok=True)
            is_private, present = self._checked_contents()  # again, since the export may have taken hours
            stale = sorted(name for name in present - files.keys() if self._is_replaced(name))
            operations = [self._hub.CommitOperationDelete(name, is_folder=False) for name in stale]
            operations += [self._hub.CommitOperationAdd(name, path) for name, path in files.items()]
            message = f"Upload {info['total_episodes']:,} episodes"
            commit = self._api.create_commit(**dataset, operations=operations, commit_message=message)
            with contextlib.suppress(self._errors.RevisionNotFoundError):
                self._api.delete_tag(**dataset, tag=tag)
            self._api.create_tag(**dataset, tag=tag, revision=commit.oid)
        visibility = "private" if is_private else "public"
        print(f"  {self._api.endpoint}/datasets/{self._id} is {visibility}", file=sys.stderr)

    def _check_id(self) -> None:
        try:
            import_extra("huggingface_hub.utils", "lerobot").validate_repo_id(self._id)
            is_valid = bool(re.fullmatch(r"[\w.-]+/[\w.-]+", self._id, re.ASCII))
        except self._errors.HFValidationError:
            is_valid = False
        if not is_valid:
            raise ConfigError(f"With push=true the destination is an id such as me/lift_cube, not {self._id!r}.")

    def _check_account(self, account: dict[str, Any]) -> None:
        if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise ConfigError("Your Hugging Face token may only read. Log in with one that may write: `hf auth login`.")
        owners = [account["name"], *(organisation["name"] for organisation in account.get("orgs", ()))]
        if self._id.partition("/")[0].lower() not in map(str.lower, owners):
            raise ConfigError(f"You cannot push to {self._id}. Its owner must be one of: {', '.join(owners)}.")

    def _checked_contents(self) -> tuple[bool, set[str]]:
        """Whether it is private, and its files."""
        is_private = bool(self._api.repo_info(self._id, repo_type="dataset").private)
        if self._private and not is_private:
            raise ConfigError(f"{self._id} is public. To publish these episodes there, pass private=false.")
        present = set(self._api.list_repo_files(self._id, repo_type="dataset"))
        if present - _OF_A_NEW_REPOSITORY and NOTES not in present and not self._replace:
            raise ConfigError(
                f"{self._id} holds files that are not from an earlier push. Choose another name, or delete them all "
                "with replace=true."
            )
        return is_private, present

    def _is_replaced(self, name: str) -> bool:
        return name not in _OF_A_NEW_REPOSITORY if self._replace else name.startswith(_FOLDERS)

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except LeRobotRLError:
            raise
        except Exception as error:  # its errors come from several HTTP libraries, depending on its version
            reason = " ".join(str(error).split())
            raise DatasetError(f"Cannot push to {self._id}: {reason:.400}") from error


def _card(repository: str, info: dict[str, Any]) -> str:
    """JSON has a string's line breaks as escapes, so no name in it can close the block of code."""
    return _CARD.format(
        id=repository,
        episodes=info["total_episodes"],
        frames=info["total_frames"],
        fps=info["fps"],
        version=info["codebase_version"],
        info=json.dumps(info, indent=2).replace("`", "\\u0060").replace("<", "\\u003c"),
    )
