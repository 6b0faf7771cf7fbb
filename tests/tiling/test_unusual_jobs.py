"""Chunks that the last tile needs again, scales on a periodic axis, and changes that a resume could miss."""

import shutil
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import tiled
from oracle import assert_same

import restride as rs

pytestmark = pytest.mark.usefixtures("without_compiling")


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "wrap", "overlap": 4, "margin": 2},
        {"mode": "wrap", "edge": "pad"},
        {"mode": "reflect", "edge": "pad"},
    ],
)
@pytest.mark.parametrize("shape", [(41,), (41, 20)])
def test_padding_decodes_no_chunk_twice(shape, options):
    x, window = np.random.default_rng(0).random(shape), (8,) * len(shape)
    source = tiled.Recording(x)
    source.chunks = (2,) * len(shape)
    assert_same(rs.map_tiles(np.flip, source, window, **options), rs.map_tiles(np.flip, x, window, **options))
    assert source.cells_read == x.size


@pytest.mark.parametrize("size", [9, 41, 42, 43])
def test_a_periodic_axis_of_any_extent_is_downsampled(size, tmp_path):
    x, call = np.arange(float(size)), {"fn": lambda b: b[:, ::4], "window": 8, "overlap": 4, "mode": "wrap"}
    assert_same(rs.map_tiles(x=x, **call), x[::4])
    assert_same(rs.map_tiles(x=da.from_array(x, 16), **call).compute(), x[::4])
    out = np.zeros_like(x[::4])
    for _ in range(2):
        assert_same(rs.map_tiles(x=x, out=out, resume=tmp_path / "progress", **call), x[::4])


@pytest.mark.parametrize("change", ["function", "input"])
def test_an_unfinished_file_of_version_1_mixes_no_jobs(change, tmp_path):
    def mirror(batch):
        return batch[:, ::-1] * 2

    x, options = np.arange(240, dtype=np.float32).reshape(40, 6), {"window": [8, 4], "overlap": [4, 2], "axis": [0, 1]}
    out = np.where(np.arange(40)[:, None] < 16, tiled.map_tiles(mirror, x, **options), np.float32(-1))
    before, path = out.copy(), shutil.copy(Path(__file__).parents[1] / "data" / "progress_v1.json", tmp_path)
    if change == "input":
        x[:20] += 50
    with pytest.raises(ValueError, match="from another job"):
        rs.map_tiles(np.negative if change == "function" else mirror, x, out=out, resume=path, **options)
    assert_same(out, before)


def with_rare_fills(fill):
    generator = np.random.default_rng(0)
    return np.where(generator.random((64, 64)) < 0.02, fill, generator.normal(288, 5, (64, 64))).astype(np.float32)


@pytest.mark.parametrize(
    ("x", "offset"),
    [
        (with_rare_fills(-9999), 3),
        (with_rare_fills(1e20), 3),
        (np.random.default_rng(0).integers(0, 150, (64, 64), np.uint8), 1),
    ],
)
def test_a_wide_range_hides_no_offset(x, offset, tmp_path):
    call = {"x": x, "window": (32, 32), "out": np.zeros_like(x), "resume": tmp_path / "progress"}
    rs.map_tiles(np.copy, **call)
    with pytest.raises(ValueError, match="function fn gave"):
        rs.map_tiles(lambda b: b + offset, **call)
    generator = np.random.default_rng(1)
    rs.map_tiles(lambda b: (b * generator.normal(1, 1e-4, b.shape)).round(3).astype(b.dtype), **call)
    assert_same(call["out"], x)
