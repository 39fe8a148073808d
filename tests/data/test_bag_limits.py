"""A compressed bag is unpacked only as far as the limit."""

import numpy as np
import pytest
from rosbags.rosbag2 import storage_mcap

import lerobot_rl as lr
from lerobot_rl.data import limits
from lerobot_rl.data.readers.ros_unpacking import limit_mcap_chunks
from lerobot_rl.errors import DatasetError
from lerobot_rl.testing.bags import BagWriter


@pytest.mark.parametrize("container", ["ros1 lz4", "sqlite3 file", "sqlite3 message", "mcap storage"])
def test_a_bag_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch, container):
    ros = BagWriter(container)
    zeros = ros.array(np.zeros(1 << 15))
    messages = [(step / 10, topic, zeros) for step in range(8) for topic in ("/state", "/command")]
    path = ros.write(tmp_path / "bag", messages)
    monkeypatch.setattr(limits, "_FREE_BYTES", 1 << 21)  # half of its contents, and more than any one message
    monkeypatch.setattr(limits, "_MAX_EXPANSION", 1)
    with pytest.raises(DatasetError, match="limit"):
        lr.load_dataset(path, tmp_path / "cache", keys={"/state": "state", "/command": "action"}, fps=10)


def test_an_mcap_chunk_is_not_unpacked_past_the_size_that_it_claims():
    limit_mcap_chunks()
    packed = storage_mcap.zstd.compress(bytes(1 << 22))
    assert storage_mcap.decompress(packed, "zstd", 1 << 22, 0) == bytes(1 << 22)
    with pytest.raises(DatasetError, match="limit of 100 bytes"):
        storage_mcap.decompress(packed, "zstd", 100, 0)
