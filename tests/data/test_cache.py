import functools
import hashlib
import http.server
import os
import shutil
import signal

import numpy as np
import pytest
import torch
from torchrl.data import ImmutableDatasetWriter, SliceSampler, TensorDictMaxValueWriter, TensorDictRoundRobinWriter
from torchrl.envs import RewardScaling

import lerobot_rl as lr
from lerobot_rl.data import cache, fingerprint
from lerobot_rl.testing.crashes import processes
from lerobot_rl.testing.episodes import assert_same, make_episode
from tests.layouts import flat, save
from tests.serving import serving


def test_a_dataset_is_converted_once_and_is_read_only(tmp_path, capsys):
    path = save(tmp_path / "data.pkl", flat())
    first = lr.load_dataset(path, root=tmp_path)
    assert "Converting" in capsys.readouterr().err
    again = lr.load_dataset(str(path), root=tmp_path, batch_size=4)
    assert capsys.readouterr().err == ""
    assert (again.root, again.sample().shape) == (first.root, (4,))
    with pytest.raises(lr.LeRobotRLError, match="read-only"):
        again.extend(again.episodes()[0])


def test_a_source_that_changed_but_kept_its_size_and_date_is_converted_again(tmp_path):
    path = save(tmp_path / "data.pkl", flat())
    old, status = lr.load_dataset(path), path.stat()
    save(path, flat(rewards=np.zeros(6)))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    assert not lr.load_dataset(path)[:]["next", "reward"].any()
    assert old[:]["next", "reward"].all()


def test_a_damaged_cache_is_converted_again(tmp_path):
    path = save(tmp_path / "data.pkl", flat())
    (lr.load_dataset(path).root / "rows.bin").unlink()
    assert len(lr.load_dataset(path)) == 6


def die_while_converting(path, root):
    from lerobot_rl.store.writer import EpisodeWriter

    write = EpisodeWriter.write
    EpisodeWriter.write = lambda *arguments: (write(*arguments), os.kill(os.getpid(), signal.SIGKILL))
    lr.load_dataset(path, root)


def test_a_killed_conversion_is_not_mistaken_for_a_cache(tmp_path):
    path, root = save(tmp_path / "data.pkl", [flat(), flat()]), tmp_path / "cache"
    child = processes.Process(target=die_while_converting, args=(path, root))
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    dataset = lr.load_dataset(path, root)
    assert len(dataset) == 12
    assert [folder for folder in root.iterdir() if folder.is_dir()] == [dataset.root]


def test_our_own_buffer_opens_in_place(tmp_path):
    lr.ExperienceReplay(tmp_path, capacity=9).extend(make_episode(0, 4))
    assert lr.load_dataset(tmp_path).root == tmp_path


def test_missing_and_unclear_paths_are_explained(tmp_path):
    for name in ("buffer", "demo_buffer"):
        save(tmp_path / name / "transitions_1.pkl", flat())
    for path, message in (("nope.pkl", "does not exist"), ("*.h5", "Nothing matches"), ("", "buffer, demo_buffer")):
        with pytest.raises(lr.LeRobotRLError, match=message):
            lr.load_dataset(tmp_path / path)


def test_a_url_is_downloaded_once_and_checked(tmp_path):
    checksum = hashlib.sha256(save(tmp_path / "site/my démos.pkl", flat()).read_bytes()).hexdigest()
    with serving(functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "site")) as site:
        url = f"{site}/my démos.pkl"
        for address, sha256, message in (
            (url, None, "pass the file's"),
            (url, "0" * 64, checksum),
            (url + "x", checksum, "404"),
        ):
            with pytest.raises(lr.LeRobotRLError, match=message):
                lr.load_dataset(address, tmp_path / "cache", sha256=sha256)
        assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
        assert len(lr.load_dataset(url, tmp_path / "cache", sha256=checksum.upper())) == 6
    assert len(lr.load_dataset(url, tmp_path / "cache", sha256=checksum)) == 6


class TestSimxarm:
    @pytest.fixture
    def open_xarm(self, tmp_path):
        save(tmp_path / "xarm_push_medium/buffer.pkl", flat(10))
        return functools.partial(lr.SimxarmExperienceReplay, "xarm_push_medium", root=tmp_path)

    def test_it_samples_at_random_or_in_order(self, open_xarm):
        assert len(set(open_xarm(300).sample()["frame_id"].tolist())) == 10
        batches = list(open_xarm(4, shuffle=False, prefetch=2))
        assert [batch["frame_id"].tolist() for batch in batches] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
        assert not torch.cat(batches)["next", "terminated"].any()

    def test_it_honours_a_sampler_a_collate_function_and_a_transform(self, open_xarm):
        options = {"collate_fn": lambda batch: batch.reshape(-1, 2), "transform": RewardScaling(0, 3)}
        batch = open_xarm(8, sampler=SliceSampler(slice_len=2), pin_memory=True, **options).sample()
        assert batch["frame_id"].diff().tolist() == [[1]] * 4
        assert (batch["next", "reward"] == 3).all()

    def test_a_writer_makes_a_lasting_writable_copy(self, open_xarm):
        writable = open_xarm(writer=TensorDictRoundRobinWriter())
        writable.extend(writable.episodes()[0])
        assert_same(writable.episodes()[0], open_xarm().episodes()[0])
        assert (len(open_xarm()), len(open_xarm(writer=TensorDictRoundRobinWriter()))) == (10, 20)
        for read_only in (open_xarm(), open_xarm(writer=ImmutableDatasetWriter())):
            with pytest.raises(lr.LeRobotRLError, match="read-only"):
                read_only.extend(writable.episodes()[0])
        with pytest.raises(lr.LeRobotRLError, match="RoundRobinWriter"):
            open_xarm(writer=TensorDictMaxValueWriter(rank_key="action"))

    def test_the_writable_copy_outlasts_a_change_of_the_rules(self, open_xarm, monkeypatch):
        writable = open_xarm(writer=TensorDictRoundRobinWriter())
        writable.extend(writable.episodes()[0])
        for module in (cache, fingerprint):
            monkeypatch.setattr(module, "RULES_VERSION", module.RULES_VERSION + 1)
        assert len(open_xarm(writer=TensorDictRoundRobinWriter())) == 20

    def test_a_missing_file_or_unknown_name_says_what_to_do(self, open_xarm, tmp_path):
        shutil.rmtree(tmp_path / "xarm_push_medium")
        with pytest.raises(lr.LeRobotRLError, match=f"Expected {tmp_path}/xarm_push_medium/buffer.pkl.*FOWM"):
            open_xarm()
        with pytest.raises(lr.LeRobotRLError, match="Did you mean 'xarm_lift_medium'"):
            lr.SimxarmExperienceReplay("xarm_lift_mediun")
