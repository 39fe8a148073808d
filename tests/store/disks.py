"""Disks that fail, and a model of one that loses power."""

import errno
import os
from pathlib import Path

import numpy as np
import pytest

from lerobot_rl import durable


class Faults:
    """Fails the nth write or sync. A failing write first stores half of its bytes, as on a full disk."""

    def __init__(self, monkeypatch, nth):
        self.countdown = nth
        self.pwrite, self.sync = os.pwrite, durable.sync
        monkeypatch.setattr(os, "pwrite", self.faulty_pwrite)
        monkeypatch.setattr(durable, "sync", self.faulty_sync)

    def faulty_pwrite(self, descriptor, data, offset):
        self.countdown -= 1
        if self.countdown == -1:
            if os.fstat(descriptor).st_size != len(data):  # the head is within a sector, and is never half-written
                self.pwrite(descriptor, data[: len(data) // 2], offset)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return self.pwrite(descriptor, data, offset)

    def faulty_sync(self, descriptor):
        self.countdown -= 1
        if self.countdown == -1:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        self.sync(descriptor)


class PowerLoss:
    """Notes what a folder might hold had the power gone at each write and sync.

    A file has what was synced, and a random subset of the writes since. Until its folder is synced, it may be under
    its old name or its new one, and either may be none. A file that replaces another does so atomically.
    """

    def __init__(self, root, promised, cuts=1):
        self.root, self.promised, self.cuts = root, promised, cuts
        self.outcomes, self.random = [], np.random.default_rng(0)
        self.files, self.synced, self.unsynced = {}, {}, {}  # by inode
        self.synced_names = self.names()
        for inode in self.files:
            self.sync_file(inode)

    def __enter__(self):
        self.pwrite, self.patch = os.pwrite, pytest.MonkeyPatch()
        self.patch.setattr(os, "pwrite", self.write)
        self.patch.setattr(durable, "sync", self.sync)
        return self

    def __exit__(self, *exception):
        self.patch.undo()
        for descriptor in self.files.values():
            os.close(descriptor)

    def promise(self, promised):
        self.promised = promised
        self.cut()

    def folders(self, parent):
        """Each outcome as a folder, with what had been promised by then."""
        for number, (contents, promised) in enumerate(self.outcomes):
            for name, content in contents.items():
                (path := parent / str(number) / name).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            yield parent / str(number), promised

    def names(self):
        names = {path.stat().st_ino: path.relative_to(self.root) for path in self.root.rglob("*") if path.is_file()}
        for inode in names.keys() - self.files.keys():
            self.files[inode] = os.open(self.root / names[inode], os.O_RDONLY)  # so that the inode is not reused
            self.synced[inode], self.unsynced[inode] = b"", []
        return names

    def write(self, descriptor, data, offset):
        self.names()
        self.unsynced[os.fstat(descriptor).st_ino].append((offset, bytes(data)))
        self.cut()
        return self.pwrite(descriptor, data, offset)

    def sync(self, descriptor):
        self.cut()
        names, inode = self.names(), os.fstat(descriptor).st_ino
        if inode in self.files:
            return self.sync_file(inode)
        folder = next(path for path in (self.root, *self.root.iterdir()) if path.stat().st_ino == inode)
        for file in self.files:
            if Path(self.root, names.get(file) or self.synced_names.get(file) or "").parent == folder:
                self.synced_names[file] = names.get(file)
        return None

    def sync_file(self, inode):
        self.synced[inode], self.unsynced[inode] = os.pread(self.files[inode], 1 << 20, 0), []

    def cut(self):
        names = self.names()
        for _ in range(self.cuts):
            contents = {}
            for inode in self.files:
                if name := (names if self.random.random() < 0.5 else self.synced_names).get(inode):
                    contents[name] = self.content(inode)
            for inode, name in self.synced_names.items():
                if name in names.values() and name not in contents:
                    contents[name] = self.content(inode)
            self.outcomes.append((contents, self.promised))

    def content(self, inode):
        content = bytearray(self.synced[inode])
        for offset, data in self.unsynced[inode]:
            if self.random.random() < 0.5:
                content = content.ljust(offset, b"\0")
                content[offset : offset + len(data)] = data
        return content
