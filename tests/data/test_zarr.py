"""Stores that the `zarr` package wrote."""

import itertools
import json
import shutil

import numcodecs
import numpy as np
import pytest
import zarr
from zarr import codecs

import lerobot_rl as lr
from lerobot_rl.data.readers.zarr_arrays import Store, ZarrArray

STATES = np.random.default_rng(0).integers(-999, 999, (23, 3)).astype("f4")
WAYS = {
    "format 2": {"zarr_format": 2},
    "Fortran order": {"zarr_format": 2, "order": "F", "compressors": numcodecs.LZ4()},
    "filters": {"zarr_format": 2, "filters": [numcodecs.Delta("f4", "f8"), numcodecs.CRC32()]},
    **{name: {"zarr_format": 2, "compressors": {"id": name}} for name in ("blosc", "zlib", "gzip", "bz2", "lzma")},
    "format 3": {},
    "big-endian": {"serializer": codecs.BytesCodec(endian="big"), "compressors": codecs.GzipCodec()},
    "transposed": {"filters": [codecs.TransposeCodec(order=(1, 0))], "compressors": codecs.BloscCodec()},
    "shards": {"shards": (10, 4)},
    "checksums": {"compressors": codecs.Crc32cCodec()},
}


def write(root, zarr_format=3, **way):
    group = zarr.open_group(root, mode="w", zarr_format=zarr_format)
    group.create_array("data/state", data=STATES, chunks=(5, 2), **way)
    group.create_array("data/action", data=STATES[:, :1] / 1000)
    group.create_array("meta/episode_ends", data=np.array([9, 23]))
    return root


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("zipped", [False, True])
def test_the_values_are_those_that_were_written(tmp_path, way, zipped):
    path = write(tmp_path / "a.zarr", **WAYS[way])
    if zipped:
        path = shutil.make_archive(tmp_path / "a", "zip", tmp_path, "a.zarr")
    first, second = lr.load_dataset(path).episodes()
    assert first["observation", "state"].tolist() == STATES[:8].tolist()
    assert second["next", "observation", "state"].tolist() == STATES[10:].tolist()


def test_a_wrong_checksum_is_refused(tmp_path):
    chunk = write(tmp_path / "a.zarr", **WAYS["checksums"]) / "data/state/c/1/0"
    chunk.write_bytes(b"\1" + chunk.read_bytes()[1:])
    with pytest.raises(lr.LeRobotRLError, match="'data.state' in rows .* is cut off or damaged.*checksum"):
        lr.load_dataset(tmp_path / "a.zarr")


@pytest.mark.parametrize("part", ["codecs", "index_codecs"])
def test_an_unlisted_codec_inside_a_shard_is_refused(tmp_path, part):
    path = write(tmp_path / "a.zarr", **WAYS["shards"]) / "data/state/zarr.json"
    metadata = json.loads(path.read_text())
    metadata["codecs"][0]["configuration"][part].append({"name": "numcodecs.pickle", "configuration": {}})
    path.write_text(json.dumps(metadata))
    with pytest.raises(lr.LeRobotRLError, match="the codec 'pickle', which is not read"):
        lr.load_dataset(tmp_path / "a.zarr")


def test_a_chunk_is_not_expanded_past_its_size(tmp_path):
    chunk = write(tmp_path / "a.zarr") / "data/state/c/1/0"
    chunk.write_bytes(numcodecs.Zstd().encode(bytes(10**7)))
    with pytest.raises(lr.LeRobotRLError, match="Destination buffer is too small"):
        lr.load_dataset(tmp_path / "a.zarr")


def test_rows_are_served_from_chunks_that_are_read_once_and_not_copied(tmp_path, count_calls):
    root = write(tmp_path / "a.zarr")
    array = Store.of_folder(root).array("data/state/", json.loads((root / "data/state/zarr.json").read_text()))
    reads = count_calls(ZarrArray, "_read")
    for start, stop in itertools.pairwise([0, 2, 4, 4, 13, 15, 21, 23]):
        assert array[start:stop].tolist() == STATES[start:stop].tolist()
    assert [(rows.start, rows.stop) for _, rows in reads] == [(0, 5), (5, 15), (15, 25)]
    assert np.shares_memory(array[16:20], array[17:22])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(3, 8, 8), (8, 8, 3)])
def test_frames_are_resized_from_a_stores_own_chunks(tmp_path, shape):
    root = write(tmp_path / "a.zarr")
    shades = np.arange(23, dtype=np.uint8)
    zarr.open_group(root).create_array("data/img", data=np.tile(shades[:, None, None, None], (1, *shape)))
    _, second = lr.load_dataset(root, resize=4, final_reward=1).episodes()
    assert second["observation", "image"][:, 0, 0, 0].tolist() == shades[9:22].tolist()
