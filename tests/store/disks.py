"""Disks that fail, and a model of one that loses power."""

import errno
import os

import numpy as np
import pytest

from lerobot_rl import durable

SECTOR = 512


def sync_as_the_thread_would(replay):
    while replay.writer._autosave.sync_one(lambda: None):
        pass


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

    A file has what was synced, and a random subset of the writes since; a journal's maps, of the sectors that differ.
    Until its folder is synced, a name may lead to its old file or to its new one, and either may be none.
    """

    def __init__(self, root, promised, cuts=1):
        self.root, self.promised, self.cuts = root, promised, cuts
        self.outcomes, self.random = [], np.random.default_rng(0)
        self.files, self.synced, self.unsynced = {}, {}, {}  # by inode
        self.mapped = set()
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
        names = {path.relative_to(self.root): path.stat().st_ino for path in self.root.rglob("*") if path.is_file()}
        for name, inode in names.items():
            if inode not in self.files:
                self.files[inode] = os.open(self.root / name, os.O_RDONLY)  # so that the inode is not reused
                self.synced[inode], self.unsynced[inode] = b"", []
                if name.parent.name == "unfinished" and name.suffix not in (".steps", ".frames"):
                    self.mapped.add(inode)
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
        for name in {*names, *self.synced_names}:
            if (self.root / name).parent == folder:
                self.synced_names[name] = names.get(name)
        return None

    def sync_file(self, inode):
        self.synced[inode], self.unsynced[inode] = self.current(inode), []

    def current(self, inode):
        return os.pread(self.files[inode], 1 << 20, 0)

    def cut(self):
        names = self.names()
        for _ in range(self.cuts):
            by_inode = {inode: self.content(inode) for inode in self.files}
            contents = {}
            for name in sorted({*names, *self.synced_names}):
                if inode := (names if self.random.random() < 0.5 else self.synced_names).get(name):
                    contents[name] = by_inode[inode]
            self.outcomes.append((contents, self.promised))

    def content(self, inode):
        content = bytearray(self.synced[inode])
        writes = self.unsynced[inode]
        if inode in self.mapped:
            current = self.current(inode)
            writes = [(offset, current[offset : offset + SECTOR]) for offset in range(0, len(current), SECTOR)]
        for offset, data in writes:
            if self.random.random() < 0.5:
                content = content.ljust(offset, b"\0")
                content[offset : offset + len(data)] = data
        return content
