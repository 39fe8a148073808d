"""Imports and exports take many short episodes at once, and each comes out as it would alone."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import lerobot_rl as lr
from lerobot_rl.data import writes
from lerobot_rl.data.exporters import lerobot, lerobot_stats
from lerobot_rl.data.readers import arrow
from lerobot_rl.data.rules.steps import StepReader
from lerobot_rl.store.writer import EpisodeWriter
from lerobot_rl.testing.episodes import assert_same, make_episode
from tests.lerobot_datasets import write_v3

COUNT = 60
LISTING = "meta/episodes/chunk-000/file-000.parquet"
ROWS = "data/chunk-000/file-000.parquet"


@pytest.fixture
def source(tmp_path, no_syncs):
    """Of unequal lengths, and with values in no order."""
    generator = torch.Generator().manual_seed(0)
    with lr.ExperienceReplay(tmp_path / "source", 1000) as replay:
        for tag in range(COUNT):
            episode = make_episode(tag, 1 + tag % 7, image=False, success=tag % 2 == 0)
            episode["action"] = torch.randn(len(episode), 2, generator=generator)
            episode["observation", "grid"] = episode["next", "observation", "grid"] = torch.ones(len(episode), 2, 4)
            replay.extend(episode, task=f"task {tag % 3}")
    return replay.root


def test_an_export_to_lerobot_reads_describes_and_writes_them_together(tmp_path, source, count_calls):
    reads = count_calls(StepReader, "read")
    described = count_calls(lerobot_stats.Stats, "result")
    lr.convert(source, tmp_path / "copy", format="lerobot", fps=10)
    assert len(reads) == 1
    assert len(described) == len(json.loads((tmp_path / "copy/meta/stats.json").read_text()))
    assert pq.ParquetFile(tmp_path / "copy" / ROWS).num_row_groups == 1


@pytest.mark.parametrize("most_bytes", [1200, 1 << 20])
def test_an_export_to_lerobot_is_the_same_together_as_one_by_one(tmp_path, source, monkeypatch, most_bytes):
    for name, limit in (("alone", 0), ("together", most_bytes)):
        monkeypatch.setattr(lerobot, "_BYTES_TOGETHER", limit)
        lr.convert(source, tmp_path / name, format="lerobot", fps=10)
    groups = pq.ParquetFile(tmp_path / "together" / ROWS).num_row_groups
    assert groups < pq.ParquetFile(tmp_path / "alone" / ROWS).num_row_groups == COUNT
    assert pq.read_table(tmp_path / "together" / ROWS) == pq.read_table(tmp_path / "alone" / ROWS)
    together, alone = (pq.read_table(tmp_path / name / LISTING) for name in ("together", "alone"))
    assert together.schema == alone.schema
    for name, expected in alone.to_pydict().items():
        actual = together[name].to_pylist()
        assert actual == expected or np.allclose(actual, expected, rtol=1e-9, atol=1e-9), name
    together, alone = (json.loads((tmp_path / name / "meta/stats.json").read_text()) for name in ("together", "alone"))
    for name, stats in alone.items():
        for what, expected in stats.items():
            assert np.allclose(together[name][what], expected, rtol=1e-9, atol=1e-9), (name, what)


def test_a_lerobot_file_is_converted_once_and_its_episodes_stored_together(tmp_path, monkeypatch, count_calls):
    write_v3(tmp_path / "source", [2 + number % 4 for number in range(COUNT - 20)] + [6] * 20)
    converted = count_calls(arrow, "column_of")
    monkeypatch.setattr("lerobot_rl.data.readers.lerobot.column_of", arrow.column_of)
    written = count_calls(EpisodeWriter, "write")
    together = lr.load_dataset(tmp_path / "source", tmp_path / "a")
    assert len(converted) < COUNT
    assert len(written) == 2  # the truncated ones have their last rows as values, and the others none
    monkeypatch.setattr(writes, "_SHORT_BYTES", 0)
    alone = lr.load_dataset(tmp_path / "source", tmp_path / "b")
    assert len(written) == 2 + COUNT
    assert_same(together[:], alone[:])
    for number in range(COUNT):
        np.testing.assert_equal(together.labels(number), alone.labels(number))


def test_a_missing_value_in_a_lerobot_file_spoils_only_its_episode(tmp_path):
    write_v3(tmp_path / "source", [4, 4, 4])
    (path,) = (tmp_path / "source").glob("data/*/*.parquet")
    table = pq.read_table(path)
    actions = table["action"].to_pylist()
    actions[5] = None
    spoilt = pa.array(actions, pa.list_(pa.float32()))
    pq.write_table(table.set_column(table.column_names.index("action"), "action", spoilt), path)
    with pytest.raises(lr.LeRobotRLError, match="episode 1"):
        lr.load_dataset(tmp_path / "source")


@pytest.mark.usefixtures("private_registries")
def test_a_reader_may_reuse_its_arrays_and_the_writes_stay_bounded(tmp_path, monkeypatch, count_calls):
    def read(path):
        episode = {"observations": np.zeros((4, 2), np.float32), "actions": np.zeros((3, 1), np.float32)}
        for number in range(COUNT):
            for column in episode.values():
                column[:] = number
            yield episode

    monkeypatch.setattr(writes, "GROUP_BYTES", 1000)
    lr.register_reader("reusing", ".reused", read)
    (tmp_path / "data.reused").touch()
    written = count_calls(EpisodeWriter, "write")
    steps = lr.load_dataset(tmp_path / "data.reused")[:]
    assert 1 < len(written) < COUNT / 5
    for key in ("action", ("observation", "state"), ("next", "observation", "state")):
        assert torch.equal(steps[key][:, 0].long(), steps["episode"])
